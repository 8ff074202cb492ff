"""`python -m examples.hugging_face_trainer`: a supernet under Hugging Face's own `Trainer`."""

import random
import tempfile

import transformers

import ehat


class SampleSubnets(transformers.TrainerCallback):
    """Each update trains another subnet. In between, validation sees the whole model."""

    def __init__(self, space):
        self.space = space

    def on_step_begin(self, args, state, control, model, **_):
        # Seeded by the step, so that all ranks and a resumed run draw the same one.
        model.set_sample_config(
            self.space.sample(random.Random(f"{args.seed} {state.global_step}"))
        )

    def on_step_end(self, args, state, control, model, **_):
        model.set_sample_config(None)


def main(name="google/bert_uncased_L-2_H-128_A-2"):
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = ehat.SupernetForSequenceClassification.from_pretrained(name, num_labels=2)
    space = model.load_space("default")
    reviews = [
        {**tokenizer(f"{opening} {thing} was {verdict}"), "labels": label}
        for label, verdicts in enumerate([("dull", "awful", "a mess"), ("fine", "great", "a joy")])
        for verdict in verdicts
        for opening in ("the", "this", "i think the", "sure enough , the")
        for thing in ("film", "book", "play", "meal", "trip", "show")
    ]
    random.Random(0).shuffle(reviews)

    with tempfile.TemporaryDirectory() as folder:
        trainer = transformers.Trainer(
            model,
            transformers.TrainingArguments(folder, num_train_epochs=6, learning_rate=5e-4),
            train_dataset=reviews[32:],
            eval_dataset=reviews[:32],
            processing_class=tokenizer,
            compute_metrics=lambda p: {"accuracy": (p.predictions.argmax(1) == p.label_ids).mean()},
            callbacks=[SampleSubnets(space)],
        )
        trainer.train()
        for size, subnet in ("largest", space.largest), ("smallest", space.smallest):
            model.set_sample_config(subnet)
            accuracy = trainer.evaluate()["eval_accuracy"]
            print(f"The {size} subnet's accuracy is {accuracy:.2f}")


if __name__ == "__main__":
    main()
