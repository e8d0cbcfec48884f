import asyncio
import functools
import random
import signal
import threading
import time

import pytest
import torch

from abreast import GRPOConfig, GRPOTrainer, InputError
from tests import agents, runs, tiny
from tests.agents import add, call
from tests.processes import Job, on_ranks

ADD = call("add", a=1, b=2)


def train_and_record(calls, data=None, kind="llama", arguments=None, **config):
    """A step's outcome, and the arguments that a reward function got in it."""
    seen = {}

    def record(**kwargs):
        seen.update(kwargs)
        return agents.size(**kwargs)

    arguments = {"tools": [add], "reward_funcs": record, **(arguments or {})}
    return runs.outcome(agents.grpo(calls, data, kind, arguments, **{"max_steps": 1, **config})), seen


def tool_results(seen):
    return [message for messages in seen["completions"] for message in messages if message["role"] == "tool"]


@pytest.mark.parametrize("kind", ["llama", "gemma2", "bloom"])
@pytest.mark.slow
def test_sampling_sees_tool_results_and_only_generated_tokens_are_trained(kind):
    got, seen = train_and_record([ADD], kind=kind, max_grad_norm=0, scale_rewards="none")
    tokenizer, model = tiny.tokenizer(chat_template=agents.TEMPLATE), agents.model(kind)
    rewards = torch.tensor(agents.size(**seen)).view(2, 4)
    advantages, terms, entropies = (rewards - rewards.mean(1, keepdim=True)).flatten(), [], []
    for prompt, ids, advantage in zip(seen["prompts"], seen["completion_ids"], advantages, strict=True):
        start = tokenizer.apply_chat_template(prompt, tools=[add], add_generation_prompt=True)["input_ids"]
        rows, generating = tiny.log_probs(model, start + ids)[len(start) - 1 : -1], True
        for row, token in zip(rows, ids, strict=True):
            if generating := generating and token != tiny.USER:
                terms.append(-advantage * row[token])
                entropies.append(-(row.exp() * row).sum().item())
            generating |= token == tiny.ASSISTANT
    torch.stack(terms).mean().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()

    runs.assert_same_weights(got.start, runs.weights(model), got.end)
    assert max(sum(m["role"] == "assistant" for m in messages) for messages in seen["completions"]) > 2
    assert got.history[0]["completions/mean_length"] == len(terms) / 8
    # With no advantage, the entropy that is logged is the sampler's.
    unrewarded = runs.outcome(agents.grpo([ADD], None, kind, {"tools": [add], "reward_funcs": lambda **_: [0] * 8}))
    assert unrewarded.history[0]["entropy"] == pytest.approx(sum(entropies) / len(entropies), rel=1e-5)


def test_no_token_is_computed_twice_between_turns():
    seen, computed = [], []

    def record(completion_ids):
        seen.extend(completion_ids)
        return [0] * 4

    trainer = agents.grpo([ADD], agents.chats(1), "gemma2", {"tools": [add], "reward_funcs": record}, max_steps=1)
    trainer.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: computed.append(0 if torch.is_grad_enabled() else ids[0].numel())
    )
    trainer.train()
    prompt = trainer.processing_class.apply_chat_template(
        agents.chats(1)[0]["prompt"], tools=[add], add_generation_prompt=True
    )["input_ids"]
    assert any(tiny.USER in ids for ids in seen)
    assert sum(computed) == len(prompt) - 1 + sum(map(len, seen))


def test_errors_go_back_to_the_model_and_are_counted():
    calls = [ADD, call("add", a=1, b="2"), call("nothing")]
    got, seen = train_and_record(calls, max_completion_length=3000, max_tool_calling_iterations=1)
    assert {(message["name"], message["content"]) for message in tool_results(seen)} == {
        ("add", "3"),
        ("add", """{'error': "unsupported operand type(s) for +: 'int' and 'str'"}"""),
        ("nothing", "{'error': 'Tool nothing not found.'}"),
    }
    failures = sum("error" in message["content"] for message in tool_results(seen))
    assert got.history[0]["tools/call_frequency"] == len(tool_results(seen)) / 8
    assert got.history[0]["tools/failure_frequency"] == failures / len(tool_results(seen))
    assert max(sum(m["role"] == "assistant" for m in messages) for messages in seen["completions"]) == 2


def test_a_result_that_does_not_fit_ends_the_completion():
    @functools.wraps(add)
    def wordy(a, b):
        return "z" * 50

    got, seen = train_and_record([ADD], arguments={"tools": [wordy]})
    assert got.history[0]["tools/call_frequency"] > 0
    assert not tool_results(seen)
    assert all(ids[-1] == tiny.END and ids.count(tiny.END) == 1 for ids in seen["completion_ids"])


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.slow
def test_tools_of_different_completions_run_at_the_same_time(is_async):
    arrived, both = [], threading.Event()

    @functools.wraps(add)
    def meet(a, b):
        arrived.append(a)
        if len(arrived) > 1:
            both.set()
        return asyncio.to_thread(both.wait, 20) if is_async else both.wait(20)

    _, seen = train_and_record([ADD], arguments={"tools": [meet]})
    assert {message["content"] for message in tool_results(seen)} == {"True"}


@pytest.mark.parametrize("max_concurrent", [1, 64])
@pytest.mark.slow
def test_a_tool_that_uses_signals_works_without_threads_and_warns_with_them(max_concurrent, caplog):
    @functools.wraps(add)
    def timed(a, b):
        signal.signal(signal.SIGUSR2, signal.getsignal(signal.SIGUSR2))

    options = {"max_concurrent_tools": max_concurrent, "max_completion_length": 500, "max_tool_calling_iterations": 1}
    got, _ = train_and_record([ADD], arguments={"tools": [timed]}, **options)
    assert (
        got.history[0]["tools/failure_frequency"]
        == ("Set max_concurrent_tools=1" in caplog.text)
        == (max_concurrent > 1)
    )


class Counter:
    made = 0

    def __init__(self):
        Counter.made += 1

    def reset(self, **row):
        self.count, self.goal = 0, random.randrange(10**6)
        return f" {self.goal}"

    def step(self) -> int:
        """Count one up."""
        before = self.count
        time.sleep(random.SystemRandom().random() / 200)
        self.count = before + 1
        return self.count

    def get_reward(self):
        return self.count


class NoTools:
    def reset(self, number):
        self.number = number

    async def get_reward(self):
        return 100 + self.number


@pytest.mark.slow
def test_each_completion_has_an_environment_and_each_group_one_task():
    Counter.made, rows = 0, [{**row, "environment": "cm"[row["number"]]} for row in agents.chats(2)]
    arguments = {"environment_factory": {"c": Counter, "m": NoTools}}
    options = {"max_completion_length": 500, "max_tool_calling_iterations": 2, "shuffle_dataset": False}
    got, seen = train_and_record([call("step")], rows, arguments=arguments, max_steps=2, reward_weights=[0], **options)

    counters = seen["environments"][:4]
    assert (Counter.made, len(set(seen["environments"]))) == (4, 8)
    assert [prompt[0]["content"] for prompt in seen["prompts"]] == [
        rows[0]["prompt"][0]["content"] + f" {counters[0].goal}"
    ] * 4 + [rows[1]["prompt"][0]["content"]] * 4
    for counter, messages in zip(counters, seen["completions"], strict=False):
        assert [m["content"] for m in messages if m["role"] == "tool"] == [str(n + 1) for n in range(counter.count)]
    assert all("not found" in message["content"] for message in tool_results({"completions": seen["completions"][4:]}))
    counted = sum(counter.count for counter in counters) / 4
    assert max(counter.count for counter in counters) > 1
    assert [got.history[1][name] for name in ("rewards/Counter/mean", "rewards/NoTools/mean", "reward")] == [
        counted,
        101,
        (counted + 101) / 2,
    ]


def without_data(**options):
    other = agents.grpo([call("step")], arguments={"tools": [add]}, **options)
    return GRPOTrainer(
        agents.model(), None, other.args, None, None, other.processing_class, environment_factory=Counter
    )


@pytest.mark.slow
def test_the_run_is_the_same_on_any_number_of_processes():
    @functools.wraps(add)
    def dice(a, b):
        return random.randrange(10)

    def work():
        exact = agents.grpo([ADD], arguments={"tools": [dice]}, full_determinism=True)
        return runs.outcome(without_data(log_completions=True, num_completions_to_print=0)), runs.outcome(exact)

    expected, exact = work()
    assert min(expected.steps("tools/call_frequency")) > 0
    # Two groups, so the third rank makes no call.
    for got, got_exact in on_ranks(3, work):
        runs.assert_same(expected, got)
        assert (runs.digest(got_exact.end), got_exact.history) == (runs.digest(exact.end), exact.history)


@pytest.mark.slow
def test_a_tool_that_hangs_is_named():
    @functools.wraps(add)
    def stuck(a, b):
        time.sleep(600)

    def work():
        from abreast import guard

        trainer = agents.grpo([ADD], arguments={"tools": [stuck]})
        guard.install(timeout=2)
        trainer.train()

    job = Job(2, work)
    assert all(job.wait(60))
    assert "in tool add" in job.output


@pytest.mark.parametrize(
    ("arguments", "data", "message"),
    [
        ({"tools": [lambda a: a]}, None, "The tool <lambda> cannot be described"),
        ({"tools": [add, add]}, None, "Two tools are named 'add'"),
        ({"tools": ["add"]}, None, "tools holds a str"),
        ({"tools": [add], "rollout_func": print}, None, "tools is refused: rollout_func"),
        ({"tools": [add], "processing_class": tiny.tokenizer()}, None, "chat template writes no tool calls"),
        ({"tools": [add]}, tiny.prompts(2), "row 0.*plain text, but tools need a conversation"),
        ({"environment_factory": dict}, None, "made a dict, which has no reset"),
        ({"environment_factory": NoTools()}, None, "holds a NoTools object"),
        ({"environment_factory": {"m": NoTools}}, None, "row 0.*'environment' is None. Use one of 'm'"),
    ],
)
def test_bad_tools_and_environments_are_refused(arguments, data, message):
    with pytest.raises(InputError, match=message):
        agents.grpo([ADD], data, arguments=arguments)


def test_settings_for_tools_are_not_silently_ignored(caplog):
    runs.grpo(max_tool_calling_iterations=2)
    assert "max_tool_calling_iterations has no effect: the trainer has no tools" in caplog.text
    with pytest.raises(InputError, match="Set max_steps"):
        without_data(max_steps=-1)
    with pytest.raises(InputError, match="max_concurrent_tools=0"):
        GRPOConfig(max_concurrent_tools=0)


def test_a_column_that_reset_lacks_is_named():
    rows = [{"prompt": tiny.turn("user", "a")}]
    with pytest.raises(InputError, match=r"NoTools\.reset cannot be called.*'number'.*can ask for prompt"):
        agents.grpo([ADD], rows, arguments={"environment_factory": NoTools}).train()


@pytest.mark.slow
def test_a_run_without_data_resumes():
    expected = runs.outcome(without_data(save_strategy="steps", save_steps=1))
    runs.assert_same(expected, runs.outcome(without_data(), resume_from_checkpoint="out/checkpoint-1"))


def test_a_rows_template_options_also_shape_the_turns_after_a_tool(monkeypatch):
    seen = []

    def record(completion_ids):
        seen.extend(completion_ids)
        return [0] * 8

    marked = agents.TEMPLATE + "{% if add_generation_prompt and marked %}<|bos|><|assistant|>{% endif %}"
    monkeypatch.setattr(agents, "TEMPLATE", marked)
    rows = [{**row, "chat_template_kwargs": {"marked": True}} for row in agents.chats(2)]
    arguments = {"tools": [add], "reward_funcs": record}
    agents.grpo([ADD], rows, "llama", arguments, max_steps=1).train()
    assert [2 * ids.count(tiny.BOS) for ids in seen] == [ids.count(tiny.ASSISTANT) for ids in seen] != [0] * 8
