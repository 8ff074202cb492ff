"""A conversation is learned as transformers will render it when it is served."""

import json
from pathlib import Path

import pytest

import ehat
from ehat.data.conversations import encode_conversations

from ..support.stock import save_stock, stock_tokenizer

# Like Llama 3.1's, it writes a call in place of the content.
TEMPLATE = (
    "{% if tools %}[tools]{{ tools | tojson }}{% endif %}{% for m in messages %}[{{ m.role }}]"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    "{{ f.name }}{{ f.arguments | tojson }}{% else %}{{ m.content }}{% endif %}"
    "<|endoftext|>{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
ASKED, ANSWER = {"role": "user", "content": "Dim it"}, {"role": "assistant", "content": "Done"}
TOOLS = [{"type": "function", "function": {"name": "dim", "parameters": {}}}]
CALL = {"name": "dim", "arguments": {"to": 1}}
CALLING = {"role": "assistant", "tool_calls": [{"type": "function", "function": CALL}]}
AS_OPENAI = {"type": "function", "function": CALL | {"arguments": '{"to": 1}'}}
SHAREGPT = [{"from": "human", "value": "Dim it"}, {"from": "gpt", "value": "Done"}]
SYSTEM = {"role": "system", "content": "Obey"}


def encoded(record, name="chats.jsonl", columns=()):
    (tokenizer := stock_tokenizer("gpt2")).chat_template = TEMPLATE
    Path(name).write_text(json.dumps([record] if name.endswith(".json") else record))
    return tokenizer, encode_conversations(Path(name), tokenizer, 999, columns)[0]


@pytest.mark.parametrize(
    ("record", "messages", "learned"),
    [
        ({"messages": [ASKED, ANSWER], "id": 7, "tools": TOOLS}, [ASKED, ANSWER], "Done"),
        (
            {"messages": [ASKED, ANSWER | {"content": "No", "weight": 0}, ASKED, ANSWER]},
            [ASKED, ANSWER | {"content": "No"}, ASKED, ANSWER],
            "Done",
        ),
        (
            {
                "messages": [
                    ASKED,
                    {"role": "assistant", "content": None, "tool_calls": [AS_OPENAI]},
                ]
            },
            [ASKED, CALLING],
            'dim{"to": 1}',
        ),
        ({"conversations": SHAREGPT, "system": "Obey"}, [SYSTEM, ASKED, ANSWER], "Done"),
        (
            {"conversations": [SHAREGPT[0], {"from": "function_call", "value": json.dumps(CALL)}]},
            [ASKED, CALLING],
            'dim{"to": 1}',
        ),
        (
            {"instruction": "Dim", "input": "it", "output": "Done"},
            [ASKED | {"content": "Dim\n\nit"}, ANSWER],
            "Done",
        ),
    ],
    ids=["tools", "weight", "call", "ShareGPT", "ShareGPT's call", "Alpaca"],
)
@pytest.mark.parametrize("name", ["chats.jsonl", "chats.json"])
def test_the_text_and_the_learned_part(record, messages, learned, name):
    tokenizer, example = encoded(record, name)
    theirs = tokenizer.apply_chat_template(messages, tools=record.get("tools"))["input_ids"]
    assert [*example["input_ids"]] == theirs
    assert tokenizer.decode(example["labels"][example["labels"] >= 0]) == f"{learned}<|endoftext|>"


def test_a_field_that_is_not_known_is_refused():
    record = {"messages": [ASKED, ANSWER], "rejected": "No"}
    with pytest.raises(ehat.InputError, match=r"line 1 has the field 'rejected'.* messages$"):
        encoded(record)
    assert encoded(record, columns=["messages"])
    with pytest.raises(ehat.InputError, match="the field 'train'"):
        encoded({"messages": [ASKED, ANSWER | {"train": False}]})


def test_by_default_no_conversation_is_cut(ehat_says):
    save_stock("model", "llama", "CausalLM")
    Path("model/chat_template.jinja").write_text(TEMPLATE)
    rows = ({"messages": [ASKED | {"content": "a" * count}, ANSWER]} for count in (3, 150))
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = "--train_file chats.jsonl --validation_file chats.jsonl"
    said = ehat_says(f"train --model_name_or_path model {files} --max_steps 1 --output_dir .")
    assert "2 examples" in said and "cut" not in said + ehat_says(f"eval model {files[25:]}")
