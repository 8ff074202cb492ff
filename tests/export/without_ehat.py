"""Runs exports with eHAT made unimportable. Its argument lists [folder, Auto class] as JSON."""

import json
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

sys.modules["ehat"] = sys.modules["ehat_kernels"] = None


def check(got, expected, real):
    torch.testing.assert_close(got[real], expected[real], rtol=0, atol=1e-4)


for folder, loader in json.loads(sys.argv[1]):
    folder, stored = Path(folder), load_file(f"{folder}.safetensors")
    print(folder, flush=True)
    inputs = {name: x for name, x in stored.items() if name.endswith(("_ids", "_mask"))}
    expected = {name: x for name, x in stored.items() if name.endswith("logits")}
    is_remote = {"trust_remote_code": any(folder.glob("modeling_*.py"))}
    model, report = getattr(transformers, loader).from_pretrained(
        folder, output_loading_info=True, **is_remote
    )
    assert not any(report.values()), report
    for name, got in model(**inputs).items():
        if name in expected:
            check(got, expected[name], stored["real"])
    if (folder / "model.onnx").exists():
        import onnxruntime

        session = onnxruntime.InferenceSession(folder / "model.onnx")
        feed, mask = dict(inputs), inputs["attention_mask"]
        if loader.endswith("CausalLM"):
            feed["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
            for past in session.get_inputs()[3:]:
                feed[past.name] = torch.zeros(len(mask), past.shape[1], 0, past.shape[3])
        outputs = session.run(list(expected), {name: x.numpy() for name, x in feed.items()})
        for got, wanted in zip(outputs, expected.values(), strict=True):
            check(torch.from_numpy(got), wanted, stored["real"])
    if "generated" in stored:
        prompt = inputs["input_ids"][:1]
        beams = 3 if loader.endswith("Seq2SeqLM") else 1
        got = model.generate(
            prompt, attention_mask=prompt * 0 + 1, max_new_tokens=6, num_beams=beams
        )
        assert torch.equal(got, stored["generated"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **is_remote)
    batch = tokenizer(["a b", "b"], padding=True, return_tensors="pt")
    assert batch["attention_mask"][1, -1] == loader.endswith("CausalLM")
    assert batch["input_ids"][0].tolist() == stored["tokens"].tolist()
    model(**batch, **({"labels": batch["input_ids"]} if loader.endswith("LM") else {}))
