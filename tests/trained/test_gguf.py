"""GGUF and the Modelfile. The test of llama.cpp itself needs a clone in LLAMA_CPP, and its programs."""

import json
import os
import shutil
from pathlib import Path

import pytest
import transformers

from abreast import InputError
from abreast.trained import export, exporting
from abreast.trained.ollama import Gaps, find_gaps, format_modelfile
from tests import tiny

# Writes what it was given in place of a model.
CONVERTER = """
import json, pathlib, sys
folder, options = pathlib.Path(sys.argv[1]), dict(word.split("=") for word in sys.argv[2:])
seen = {"files": [path.name for path in folder.iterdir()], "type": options["--outtype"]}
seen["eos"] = json.loads((folder / "tokenizer_config.json").read_text())["eos_token"]
pathlib.Path(options["--outfile"]).write_text(json.dumps(seen))
"""
TURNS = "{% for m in messages %}BODY{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"


def clone(converter):
    Path("clone").mkdir()
    Path("clone/convert_hf_to_gguf.py").write_text(converter)
    return "clone"


def test_the_converter_gets_a_whole_model_that_ends_at_the_templates_token():
    tiny.saved(tiny.model(), "base")
    Path("base/tokenizer.model").touch()
    tiny.model().save_pretrained("run")
    tiny.tokenizer(eos_token="<|pad|>").save_pretrained("run")
    Path("run/abreast.json").write_text(json.dumps({"format": 1, "base_model": "base", "quantization_config": None}))
    result = export("run", "out", format="gguf", dtype="float16", llama_cpp=clone(CONVERTER), check=False)
    seen = json.loads(result.path.read_text())
    assert {"config.json", "model.safetensors", "chat_template.jinja", "tokenizer.model"} <= set(seen["files"])
    assert (seen["type"], seen["eos"]) == ("f16", "<|end|>")
    assert sorted(path.name for path in Path("out").iterdir()) == ["Modelfile", "model.gguf"]
    modelfile = Path("out/Modelfile").read_text().splitlines()
    assert {"FROM ./model.gguf", 'PARAMETER stop "<|end|>"', 'PARAMETER stop "<|pad|>"'} <= set(modelfile)


@pytest.mark.parametrize(
    ("converter", "settings", "message"),
    [
        (None, {}, "needs llama.cpp's convert_hf_to_gguf.py.*git clone"),
        (CONVERTER, {"check": True}, "llama-server is missing"),
        (CONVERTER, {"quantize": "q8_0"}, "llama-quantize is missing"),
        ("import not_installed", {}, r"No module named 'not_installed'. Install the extra"),
        ("print('ERROR: Model A is not supported'); exit(1)", {}, "Model A is not supported. A newer llama.cpp"),
    ],
    ids=["no converter", "no server", "no quantiser", "no package", "unknown model"],
)
def test_a_missing_or_failing_tool_is_named_and_leaves_nothing(converter, settings, message, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("LLAMA_CPP", clone(converter) if converter else "")
    with pytest.raises(InputError, match=message):
        export(tiny.saved(tiny.model(), "run"), "out", format="gguf", **{"check": False, **settings})
    assert not Path("out").exists()


def test_the_gaps_hold_a_default_system_prompt_and_not_the_bos_that_ollama_adds():
    default = "{{ bos_token }}{% if messages[0].role != 'system' %}<|system|>Be kind.<|end|>{% endif %}"
    tokenizer = tiny.tokenizer(adds="<|bos|> $A", chat_template=default + tiny.TEMPLATE)
    to_user, to_assistant = "<|end|><|user|>", "<|end|><|assistant|>"
    expected = Gaps(f"<|system|>Be kind.{to_user}", "<|system|>", to_user, to_assistant, to_user, to_assistant)
    assert find_gaps(tokenizer) == expected


def test_a_system_prompt_that_the_template_refuses_goes_before_the_users_text():
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    gaps = find_gaps(tiny.tokenizer(chat_template=refusal + tiny.TEMPLATE))
    assert (gaps.before_system, gaps.after_system) == ("<|user|>", "\n\n")


def test_a_templates_own_text_is_not_read_as_syntax():
    template = TURNS.replace("BODY", """{{ '{{ \"\"\"' }}{{ m.content }}<|end|>""")
    modelfile = format_modelfile("a.gguf", tiny.tokenizer(chat_template=template), [])
    assert modelfile.count('"""') == 2 and r'{{- "{{ \"\"\"" }}' in modelfile


def test_a_template_that_numbers_its_turns_is_left_out_with_a_warning(caplog):
    tokenizer = tiny.tokenizer(chat_template=TURNS.replace("BODY", "{{ loop.index }}: {{ m.content }}<|end|>"))
    assert "TEMPLATE" not in format_modelfile("a.gguf", tokenizer, [])
    assert "has no TEMPLATE" in caplog.text


@pytest.mark.slow
@pytest.mark.skipif(not (os.getenv("LLAMA_CPP") and shutil.which("llama-server")), reason="llama.cpp is absent")
def test_llama_cpp_predicts_as_the_trained_model_does_and_another_model_fails_the_check(monkeypatch):
    # The converter takes only tokenizers that it knows.
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 128, "intermediate_size": 128, "initializer_range": 0.3}
    tiny.model(**sizes, eos_token_id=tokenizer.eos_token_id).save_pretrained("run")
    tokenizer.save_pretrained("run")
    result = export("run", "out", format="gguf")
    assert result.path.read_bytes().startswith(b"GGUF") and result.kl < 1e-3
    quantized = export("run", "small", format="gguf", quantize="q8_0")
    assert quantized.path.stat().st_size < result.path.stat().st_size / 2 and quantized.kl > result.kl

    monkeypatch.setattr(exporting, "merged_model", lambda *_: tiny.model(**sizes, seed=1))
    with pytest.raises(InputError, match="was not kept: its predictions"):
        export("run", "wrong", format="gguf")
