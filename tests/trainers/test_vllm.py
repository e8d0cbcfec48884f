import copy
import json
import socket
from pathlib import Path

import peft
import pytest
import torch

from abreast import GRPOConfig, InputError, PPOConfig, PPOTrainer
from abreast.rollout import vllm_weights
from abreast.rollout.vllm_client import VLLMClient
from tests import agents, runs, tiny, vision
from tests.processes import on_ranks, refusal_on_ranks
from tests.vllm_server import HTTPError, Server

GAP = "sampling/sampling_logp_difference/max"
RECORDED = Path(__file__).parents[1] / "vllm_replies.json"


def use(server):
    return {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": server.url}


def completion_requests(server):
    return [body for _, body in server.requests if body and body.get("stream")]


@pytest.mark.parametrize("kind", ["GRPO", "RLOO", "PPO"])
@pytest.mark.slow
def test_each_update_arrives(kind, monkeypatch):
    monkeypatch.setattr(vllm_weights, "_FILE_BYTES", 50_000)
    with Server(mode="processed_logprobs") as server:
        evaluated = {"eval_dataset": tiny.prompts(2)}
        trainer = runs.grpo(None, None, evaluated, kind=kind, temperature=0.7, learning_rate=0.03, **use(server))
        got = runs.outcome(trainer)
        assert trainer.evaluate()[f"eval_{GAP}"] < 1e-4
    assert len(got.steps(GAP)) == 3
    assert max(got.steps(GAP)) < 1e-4
    assert runs.digest(got.start) != runs.digest(got.end)
    trained = {name.removeprefix("pretrained_model."): weight for name, weight in got.end.items()}
    assert all(torch.equal(weight, trained[name]) for name, weight in server.model.named_parameters())
    assert len({body["seed"] for body in completion_requests(server)}) == 20 + 8
    assert not list(Path("out").glob("vllm-*"))


@pytest.mark.slow
def test_lora_is_merged_on_the_server_and_never_into_the_base():
    with Server() as server:
        got = runs.outcome(
            runs.grpo(None, None, {"peft_config": peft.LoraConfig(r=4)}, learning_rate=1.0, **use(server))
        )
    assert max(got.steps(GAP)) < 1e-4
    assert runs.digest(runs.weights(server.model)) != runs.digest(runs.weights(tiny.model()))
    assert all(torch.equal(got.start[name], got.end[name]) for name in got.start if "lora" not in name)


@pytest.mark.parametrize("renews", [True, False])
@pytest.mark.slow
def test_a_tied_head_is_sent_to_a_cpu_server_and_a_stale_one_is_reported(renews, caplog):
    served_model = tiny.model("qwen3")
    served_model.lm_head.weight = torch.nn.Parameter(served_model.lm_head.weight.clone())
    if not renews:
        served_model.register_load_state_dict_pre_hook(lambda _, weights, *rest: weights.__delitem__("lm_head.weight"))
    with Server(served_model) as server:
        got = runs.outcome(runs.grpo(None, tiny.model("qwen3"), **use(server)))
    assert (max(got.steps(GAP)) < 1e-4) == ("has grown from" not in caplog.text) == renews


def train_on_images(family, server):
    settings = {"max_steps": 2, "num_generations": 2, "max_completion_length": 3, **use(server)}
    rows = vision.rows([1, 2, 0, 3])
    return runs.outcome(runs.grpo(rows, vision.saved(family, family), {"processing_class": None}, **settings))


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma3", "gemma4"])
@pytest.mark.slow
def test_the_server_sees_the_images_that_the_policy_does(family):
    with Server(vision.model(family, seed=9), processor=vision.processor(family)) as server:
        got = train_on_images(family, server)
    assert len(got.steps(GAP)) == 2 and max(got.steps(GAP)) < 1e-4
    with_images = [body for body in completion_requests(server) if "content_parts" in body]
    assert all(str(vision.IMAGE) in body["sampling_params"]["logit_bias"] for body in with_images)
    names = {(part["uuid"], part["url"], body["cache_salt"]) for body in with_images for part in body["content_parts"]}
    assert len(names) == len({uuid for uuid, *_ in names}) == 12  # six images, under two versions of the tower


def test_a_server_that_reads_images_differently_or_not_at_all_is_refused():
    other = copy.deepcopy(vision.processor("idefics3"))
    other.image_processor.do_image_splitting = False
    with Server(vision.model("idefics3"), processor=other) as server:
        with pytest.raises(InputError, match="made other tokens of a prompt with images"):
            train_on_images("idefics3", server)
        server.processor, server._reload = None, lambda _: None
        with pytest.raises(InputError, match="Start it with --enable-scale-out"):
            train_on_images("idefics3", server)


def weights_by_hand(gaps, mode, low, high):
    ratio = gaps.sum().exp().expand(len(gaps)) if mode.startswith("sequence") else gaps.exp()
    return ratio * ((low <= ratio) & (ratio <= high)) if mode.endswith("mask") else ratio.clamp(low, high)


@pytest.mark.parametrize(
    ("kind", "loss_type", "mode"),
    [
        *(("GRPO", "dapo", f"{level}_{how}") for level in ("token", "sequence") for how in ("mask", "truncate")),
        ("GRPO", "vespo", "token_mask"),
        ("RLOO", None, "token_truncate"),
    ],
)
@pytest.mark.slow
def test_the_loss_is_weighted_by_the_importance_ratio(kind, loss_type, mode):
    seen, bounds = {}, (0.85, 1.1)
    options = {"loss_type": loss_type, "scale_rewards": "none"} if loss_type else {"beta": 0.0}
    options |= dict(zip(("vllm_importance_sampling_clip_min", "vllm_importance_sampling_cap"), bounds, strict=True))

    def record(**arguments):
        seen.update(arguments)
        return [0, 0, 0, 4]

    with Server(skew=1.1) as server:
        options |= {"max_steps": 1, "max_grad_norm": 0, "vllm_importance_sampling_mode": mode, **use(server)}
        trainer = runs.grpo(
            tiny.prompts(1), None, {"reward_funcs": record}, kind=kind, max_completion_length=3, **options
        )
        got = runs.outcome(trainer)

    model, prompt, loss, gaps = tiny.model(), tiny.tokenizer().encode(seen["prompts"][0]), 0, []
    for ids, advantage in zip(seen["completion_ids"], [-1, -1, -1, 3], strict=True):
        rows = tiny.log_probs(model, prompt + ids)[len(prompt) - 1 : -1]
        trained, served = (table[range(len(ids)), ids] for table in (rows, (rows * 1.1).log_softmax(-1)))
        gaps.append((trained - served).detach())
        weights = weights_by_hand(gaps[-1], mode, *bounds)
        if loss_type == "vespo":
            w, (k, decay) = weights[weights > 0].prod(), (2, 3) if advantage > 0 else (3, 2)
            weights = (weights > 0) * w**k * (decay * (1 - w)).exp()
        loss -= advantage * (weights.prod() * trained.sum() / 3 if kind == "RLOO" else (weights * trained).sum() / 12)
    loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()

    runs.assert_same_weights(got.start, runs.weights(model), got.end)
    assert got.history[0][GAP] == pytest.approx(torch.cat(gaps).abs().max().item(), abs=1e-5)
    assert 0 < got.history[0]["sampling/frac_modified_importance_sampling_ratio"] < 1


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.slow
def test_ppo_with_a_loop_of_its_own(masked):
    """Bounds that no ratio meets mask the policy's loss, but not for a response that the script has edited."""
    bounds = {"vllm_importance_sampling_clip_min": 2.0} if masked else {}
    with Server() as server:
        config = PPOConfig(**{**runs.CONFIG, "learning_rate": 0.01}, ppo_epochs=1, **bounds, **use(server))
        trainer = PPOTrainer(config, tiny.model(), None, tiny.tokenizer())
        queries = [torch.tensor([7, 8, 9]), torch.tensor([10])]
        for _ in range(2):
            options = {"return_prompt": False, "max_new_tokens": 5, "do_sample": True, "generate_ref_response": True}
            stats = trainer.step(queries, trainer.generate(queries, **options)[0], [0.0, 1.0])
            assert stats[GAP] < 1e-4
            assert stats["sampling/importance_sampling_ratio/mean"] == pytest.approx(1 - masked, abs=1e-4)
        assert stats["ppo/loss/policy"] == 0 or not masked
        assert len(completion_requests(server)) == 4
        edited = trainer.step(queries, [torch.tensor([11, 12])] * 2, [0.0, 1.0])
        assert GAP not in edited
        assert edited["sampling/raw_importance_sampling_ratio/mean"] == 1


@pytest.mark.slow
def test_the_run_is_the_same_on_any_number_of_processes_with_tools_too():
    with Server(agents.model()) as server:
        options = use(server)

        def work():
            trainer = agents.grpo([agents.call("add", a=1, b=2)], arguments={"tools": [agents.add]}, **options)
            return runs.outcome(trainer)

        expected = work()
        assert min(expected.steps("tools/call_frequency")) > 0
        assert max(expected.steps(GAP)) < 1e-4
        for got in on_ranks(3, work):
            runs.assert_same(expected, got)


@pytest.mark.slow
def test_a_fault_of_the_server_is_one_error_on_all_ranks():
    """The third rank has no group, and so would never notice."""

    def cut(path, body):
        if body and body.get("stream"):
            raise ConnectionError

    with Server(before=cut) as server:
        options = use(server)
        assert "is gone" in refusal_on_ranks(3, lambda: runs.grpo(**options).train())


def stall(server, path, body):
    if body and body.get("stream"):
        server.closing.wait()
        raise ConnectionError


def restarted(server, path, body):
    if path == "/weight_info":
        server.version = "default"


def ignore_later_updates(server, path, body):
    server.loads = server.version == "default"


def ignore_updates(server, path, body):
    server.loads = False


def without_dev_mode(server, path, body):
    if path.startswith("/server_info"):
        raise HTTPError(404, "Not Found")


def hide_the_folder(server, path, body):
    if path == "/collective_rpc":
        body["kwargs"]["weights_path"] += "-unseen"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (stall, "was silent for 1 s while it generated"),
        (restarted, "serves the weights 'default', not this run's 'step-0-"),
        (ignore_later_updates, "serves old weights"),
        (ignore_updates, "does not serve the policy"),
        (without_dev_mode, "VLLM_SERVER_DEV_MODE=1"),
        (hide_the_folder, "status 500.*vllm_weights_dir"),
    ],
)
@pytest.mark.slow
def test_each_fault_is_named(fault, message):
    with Server(before=lambda *request: fault(server, *request)) as server, pytest.raises(InputError, match=message):
        timeout = {"vllm_server_timeout": 1} if fault is stall else {}
        runs.grpo(learning_rate=0.03, **timeout, **use(server)).train()


def test_a_server_that_never_comes_up():
    with socket.socket() as closed, pytest.raises(InputError, match=r"did not come up in 0\.1 s"):
        closed.bind(("127.0.0.1", 0))
        address = {"vllm_server_host": "127.0.0.1", "vllm_server_port": closed.getsockname()[1]}
        runs.grpo(use_vllm=True, vllm_mode="server", vllm_server_timeout=0.1, **address).train()


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("raw_logprobs", {"temperature": 0.7}),
        ("processed_logprobs", {"top_p": 0.9}),
        ("raw_logprobs", {"vllm_structured_outputs_regex": "a+"}),
    ],
)
@pytest.mark.slow
def test_log_probs_of_another_distribution_are_never_used(mode, options, caplog):
    with Server(mode=mode) as server:
        with pytest.raises(InputError, match="cannot be compared"):
            runs.grpo(**options, **use(server)).train()
        got = runs.outcome(runs.grpo(vllm_importance_sampling_correction=False, max_steps=1, **options, **use(server)))
    assert not got.steps(GAP)
    assert "is not logged" in caplog.text
    request = completion_requests(server)[0]
    assert (request["temperature"], request["top_p"]) == (options.get("temperature", 1), options.get("top_p", 1))
    assert request["structured_outputs"] == ({"regex": "a+"} if "vllm_structured_outputs_regex" in options else None)


@pytest.mark.slow
def test_completions_end_at_the_servers_max_model_len():
    rows, endless = [{"prompt": "z" * 120}], {"generation_kwargs": {"eos_token_id": -1}}
    with Server() as server:
        assert runs.outcome(runs.grpo(rows, **endless, **use(server))).steps("completions/min_length") == [8]
        with pytest.raises(InputError, match="holds 128 tokens, and a prompt has 130"):
            runs.grpo([{"prompt": "z" * 130}], **use(server)).train()


@pytest.mark.slow
def test_colocate_is_the_built_in_sampler(caplog):
    got = runs.outcome(runs.grpo(use_vllm=True, vllm_server_port=1234, vllm_enable_sleep_mode=True, max_steps=1))
    assert runs.digest(got.end) == runs.digest(runs.outcome(runs.grpo(max_steps=1)).end)
    for message in ("served by the built-in sampler", "vllm_server_port has no effect", "sleep_mode has no effect"):
        assert message in caplog.text


@pytest.mark.parametrize(
    "options",
    [
        {"vllm_mode": "remote"},
        {"vllm_server_base_url": "localhost:8000"},
        {"vllm_importance_sampling_mode": "mask"},
        {"vllm_importance_sampling_mode": "sequence_mask", "loss_type": "vespo"},
        {"vllm_importance_sampling_clip_min": 4.0},
        {"vllm_structured_outputs_regex": "a", "use_vllm": False},
    ],
)
def test_bad_settings_are_named(options):
    with pytest.raises(InputError, match=f"{next(iter(options))}.* is refused"):
        GRPOConfig(**{"use_vllm": True, "vllm_mode": "server", **options})


def assert_same_structure(fake, real):
    """Every field of the fake server's reply is in the real one, with the same type."""
    assert type(fake) is type(real)
    if isinstance(fake, dict):
        for name, value in fake.items():
            assert_same_structure(value, real[name])
    elif isinstance(fake, list):
        assert bool(fake) == bool(real)
        for end in (0, -1)[: len(fake)]:
            assert_same_structure(fake[end], real[end])


def test_the_fake_server_answers_as_the_real_server_did():
    """`python -m benchmarks.vllm_trial --record` writes the file."""
    recorded = json.loads(RECORDED.read_text())
    with Server() as server:
        runs.grpo(max_steps=1, **use(server)).train()
        sent = {(path, frozenset(body or ())) for path, body in server.requests}
        assert sent == {(exchange["path"], frozenset(exchange["request"] or ())) for exchange in recorded}
        tiny.model().save_pretrained("weights")
        client = VLLMClient(server.url, 20)
        for exchange in recorded:
            path, body = exchange["path"], exchange["request"]
            if path == "/collective_rpc":
                body["kwargs"]["weights_path"] = "weights"
            if body and "prompt" in body:
                server.model.resize_token_embeddings(max(body["prompt"]) + 1, mean_resizing=False)
            assert_same_structure(
                list(client.stream(path, body)) if exchange["stream"] else client.call(path, body), exchange["reply"]
            )
