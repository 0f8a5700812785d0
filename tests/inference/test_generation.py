import io
import json
import shutil
import sys

import pytest
import torch
from chats import turns, write_chats
from exports import exported, load_remote

from tnl.common.errors import ConfigError, RunError
from tnl.data.chat import PLAIN_TEMPLATE
from tnl.data.errors import DataError
from tnl.inference.device.decoder import Decoder
from tnl.scripts.generate import main


def printed(capsys, *words):
    capsys.readouterr()
    main([f"model={exported().folder}", "max_new_tokens=20", "device=cpu", *words])
    return capsys.readouterr().out


@pytest.mark.parametrize("beams", [1, 3])
def test_it_prints_what_the_exports_generate_gives(capsys, beams):
    ids = load_remote(exported().folder).generate(
        torch.tensor([list(b"state: de")]), max_new_tokens=20, num_beams=beams
    )
    expected = bytes(token for token in ids[0].tolist() if token < 256).decode()
    assert printed(capsys, "prompt=state: de", "temperature=0", f"beams={beams}") == expected + "\n"


def test_a_seed_repeats_a_sample(capsys):
    assert printed(capsys, "seed=1") == printed(capsys, "seed=1") != printed(capsys, "seed=2")


def test_text_appears_before_generation_ends(monkeypatch):
    run, events, launch = exported().run, [], Decoder.run
    monkeypatch.setattr(Decoder, "run", lambda *args: events.append(None) or launch(*args))
    monkeypatch.setattr(sys.stdout, "write", events.append)
    main([f"model={run}", "prompt=state", "max_new_tokens=3", "temperature=0", "device=cpu"])
    before_each_pass = ["".join(filter(None, events[:index])) for index, event in enumerate(events) if event is None]
    assert [len(text) for text in before_each_pass] == [5, 6, 7]


@pytest.mark.parametrize("beams", [1, 2])
def test_the_text_ends_before_a_stop_string(capsys, beams):
    greedy = ("prompt=state:", "temperature=0", f"beams={beams}")
    new = printed(capsys, *greedy).removeprefix("state:")
    assert printed(capsys, *greedy, f"stop=['{new[8:10]}']") == f"state:{new[: new.index(new[8:10])]}\n"


FILES = {
    "p.txt": "\ufeffstate: de\r\n\r\nbücher, a\r\nx",
    "p.jsonl": '{"id": 1, "prompt": "state: de"}\n{"prompt": "bücher, a"}\n{"prompt": "x"}',
    "text.jsonl": '{"text": "state: de"}\n{"text": "bücher, a"}\n{"text": "x"}',
    "p.csv": 'id,Prompt\n1,state: de\n2,"bücher, a"\n3,x\n',
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_of_prompts_gives_a_line_for_each_as_if_it_were_alone(capsys, tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name].encode())
    out = tmp_path / "new" / "out.jsonl"
    printed(capsys, f"prompts={tmp_path / name}", f"out={out}", "seed=5", "batch_size=2")
    lines = [json.loads(line) for line in out.read_bytes().splitlines()]
    assert [line["prompt"] for line in lines] == ["state: de", "bücher, a", "x"]
    assert printed(capsys, "prompt=bücher, a", "seed=6") == f"bücher, a{lines[1]['completion']}\n"
    with pytest.raises(ConfigError, match="overwrite=true"):
        printed(capsys, f"prompts={tmp_path / name}", f"out={out}")


def test_a_conversation_carries_its_earlier_turns(capsys, tmp_path, monkeypatch):
    folder = shutil.copytree(exported().folder, tmp_path / "chat")
    (folder / "chat_template.jinja").write_text(PLAIN_TEMPLATE)
    monkeypatch.setattr(sys, "stdin", io.StringIO("one\n\ntwo\n"))
    common = (f"model={folder}", "temperature=0", "stop=['\n']")
    first, second = printed(capsys, *common, "chat=true").splitlines()
    chats = write_chats(tmp_path / "chats.jsonl", [turns("one"), turns("one", first, "two")])
    lines = printed(capsys, *common, f"prompts={chats}").splitlines()
    assert [json.loads(line)["completion"] for line in lines] == [first, second]


def test_bad_requests_name_their_fix(tmp_path):
    with pytest.raises(ConfigError, match="top_p"):
        main(["model=any", "top_p=0"])
    with pytest.raises(RunError, match="Name an export or a run folder"):
        main([f"model={tmp_path}"])


@pytest.mark.parametrize("beams", [1, 2])
def test_the_prompt_is_printed_as_typed(capsys, beams):
    prompt = "[bold]007 ${x} <|endoftext|> bücher , a=b\\n"
    assert printed(capsys, f"prompt={prompt}", f"beams={beams}").startswith(prompt)


@pytest.mark.parametrize("word", ["temperature=1e-320", "repetition_penalty=1e-320", "repetition_penalty=1e308"])
def test_a_factor_that_would_overflow_the_logits_is_refused(capsys, word):
    with pytest.raises(ConfigError, match=word.partition("=")[0]):
        printed(capsys, word)


def prompts_of(capsys, path, content):
    path.write_text(content)
    return [json.loads(line)["prompt"] for line in printed(capsys, f"prompts={path}", "max_new_tokens=1").splitlines()]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("p.txt", "a\u2028b\nc\u2029\x85\x0b\x0c\x1cd\n", ["a\u2028b", "c\u2029\x85\x0b\x0c\x1cd"]),
        ("p.csv", "id,prompt\n1,007\n,\n2,b\n,\n", ["007", "b"]),
    ],
)
def test_only_a_newline_ends_a_prompt_and_an_empty_row_is_none(capsys, tmp_path, name, content, expected):
    assert prompts_of(capsys, tmp_path / name, content) == expected


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("p.jsonl", '{"prompt": 42, "text": "an answer"}\n{"prompt": "b", "text": "another"}', "line 1.*42"),
        ("p.jsonl", '{"prompt": "a"}\n{"prompt": null}', "prompt 2 is empty"),
        ("p.csv", "id,score\n1,2\n", "no column 'prompt'"),
        ("p.txt", '{"prompt": "a"}\n{"prompt": "b"}\n', r"\.jsonl"),
        ("p.jsonl", json.dumps({"messages": turns("sky?", "blue")}), "ends with an answer"),
    ],
)
def test_a_file_whose_prompts_are_unclear_is_refused(capsys, tmp_path, name, content, cause):
    with pytest.raises(DataError, match=cause):
        prompts_of(capsys, tmp_path / name, content)
