"""Nothing that trains a model needs its inputs to be text."""

import pytest
import torch
from transformers import BertConfig

import ehat
from ehat.models.input_format import InputFormat


class Patches(InputFormat):
    def collate(self, examples):
        return {"patches": torch.tensor([example["patches"] for example in examples])}

    def token_mask(self, batch):
        return torch.ones(batch["patches"].shape[:2], dtype=torch.bool)


class PatchClassifier(ehat.SupernetForSequenceClassification):
    main_input_name, input_format = "patches", Patches()

    def forward(self, patches, **others):
        return super().forward(inputs_embeds=patches, **others)


def test_a_model_without_ids_or_a_tokenizer_is_distilled_scored_and_resumed(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = PatchClassifier(BertConfig(vocab_size=4, num_hidden_layers=2, **sizes))
    patches = torch.randn(64, 3, 16)
    patches[::2, :, 0] += 6
    data = [{"patches": row.tolist(), "labels": n % 2} for n, row in enumerate(patches)]

    def accuracy(logits, labels):
        return {"accuracy": (logits.argmax(1) == labels).mean()}

    recipe = {"learning_rate": 1e-2, "warmup_steps": 0, "sampling": "sandwich", "distill": True}
    for steps in 10, 20:
        config = ehat.TrainingConfig(
            output_dir=tmp_path, max_steps=steps, eval_steps=10, resume=True, cpu=True, **recipe
        )
        done = ehat.Trainer(model, config, data, data, metrics=accuracy).train()
    assert done["resumed_from_step"] == 10 and done["last"]["accuracy"] == pytest.approx(1, abs=0.1)
    assert done["seen"]["train"] == {"examples": 640, "tokens": 3 * 640}
