"""Small chat templates, each with a quirk that real ones have."""

from tests import tiny

MARKERS = ["<|system|>", "<|tool|>", "<|sep|>", "<|over|>", "<|wait|>", "<think>", "</think>", "<call>", "</call>"]

_PARTS = {
    "turns": "messages",
    "before": "",
    "head": "<|{{ m.role }}|>",
    "thought": "",
    "content": "{{ m.content }}",
    "calls": "m.tool_calls or []",
    "call": "{{ c.function.name }} {{ c.function.arguments | tojson }}",
    "after": "",
    "end": "<|end|>",
    "prompt": "<|assistant|>",
}


def template(**changes):
    part = _PARTS | changes
    return (
        "{% set ns = namespace(asked=0) %}{% for m in messages %}{% if m.role == 'user' %}"
        "{% set ns.asked = loop.index0 %}{% endif %}{% endfor %}"
        "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
        f"{{% for m in {part['turns']} %}}{part['before']}{part['head']}{part['thought']}{part['content']}"
        f"{{% for c in {part['calls']} %}}<call>{part['call']}</call>{{% endfor %}}{part['after']}{part['end']}"
        f"{{% endfor %}}{{% if add_generation_prompt %}}{part['prompt']}{{% endif %}}"
    )


def _thinks(when):
    return f"{{% if m.reasoning_content and {when} %}}<think>{{{{ m.reasoning_content }}}}</think>{{% endif %}}"


def _on(role, text, otherwise=""):
    return f"{{% if m.role == '{role}' %}}{text}{{% else %}}{otherwise}{{% endif %}}"


_ANSWER = "{{ m.content.split('</think>')[-1] if m.role == 'assistant' else m.content }}"
_INSIDE = (
    "{% if m.tool_calls %}{{ m.content if loop.last }}<|wait|>"
    "{% set seen = namespace(done=false) %}{% for r in messages[loop.index:] %}"
    "{% if r.role != 'tool' %}{% set seen.done = true %}{% elif not seen.done %}[{{ r.content }}]{% endif %}"
    "{% endfor %}{{ m.content if not loop.last }}{% endif %}"
)

# For each quirk: the template, and the pieces that it has no way to write.
QUIRKS = {
    "plain": (template(thought=_thinks("true")), ""),
    "trims": (template(content="\n{{ m.content | trim }} ", end="<|end|>\n"), "reasoning"),
    "empties parts": (template(content="{{ m.content if m.content is string }}"), "reasoning"),
    "needs parts": (template(content="{% for part in m.content %}{{ part.text }}{% endfor %}"), "reasoning"),
    "needs text arguments": (template(call="{{ c.function.name + ' ' + c.function.arguments }}"), "reasoning"),
    "prints arguments": (template(call="{{ c.function.name }} {{ c.function.arguments }}"), "reasoning"),
    "needs dict arguments": (
        template(
            call="{{ c.function.name }}{% for k, v in c.function.arguments | dictsort %} {{ k }}={{ v }}{% endfor %}"
        ),
        "reasoning",
    ),
    "needs flat calls": (template(call="{{ c.arguments | tojson }} for {{ c.name }}"), "reasoning"),
    "needs the result's name": (template(head="<|{{ m.role }}|>" + _on("tool", "{{ m.name + ': ' }}")), "reasoning"),
    "quotes results": (template(content=_on("tool", "{{ m.content | tojson }}", "{{ m.content }}")), "reasoning"),
    "takes any tool_calls for a call": (
        template(content="{{ m.content if 'tool_calls' not in m }}"),
        "reasoning words tags-by-call",
    ),
    "calls only without content": (
        template(content="{{ m.content or '' }}", calls="(m.tool_calls if m.get('content') is none else [])"),
        "reasoning words any-tags-by-call",
    ),
    "drops calls": (template(calls="[]"), "reasoning call"),
    "writes one call": (template(calls="(m.tool_calls or [])[:1]"), "reasoning calls"),
    "drops results": (template(turns="messages if m.role != 'tool'"), "reasoning result"),
    "drops the system": (template(turns="messages if m.role != 'system'"), "reasoning system"),
    "has the system only in a prompt": (
        template(
            turns="messages if m.role != 'system'",
            thought="{% if loop.last and m.role == 'user' and messages[0].role == 'system' %}"
            "{{ messages[0].content }}: {% endif %}",
        ),
        "reasoning",
    ),
    "cuts reasoning": (template(content=_ANSWER, prompt="<|assistant|><think>\n"), ""),
    "cuts earlier reasoning": (
        template(
            thought=_thinks("loop.index0 > ns.asked"),
            content=f"{{% if loop.index0 > ns.asked %}}{{{{ m.content }}}}{{% else %}}{_ANSWER}{{% endif %}}",
        ),
        "",
    ),
    "always opens a block": (template(thought=_on("assistant", "<think>{{ m.reasoning_content }}</think>")), ""),
    "reasons only before a call": (
        template(thought="{% if m.reasoning and m.tool_calls %}({{ m.reasoning }})<|sep|>{% endif %}"),
        "",
    ),
    "has results inside the turn": (
        template(
            before="{% if m.role != 'tool' %}",
            content="{{ m.content if not m.tool_calls }}",
            after=_INSIDE,
            end="{{ '<|end|>' if m.content or not m.tool_calls }}{% endif %}",
        ),
        "reasoning",
    ),
    "never closes a turn": (template(end=""), "reasoning"),
    "closes each piece": (
        template(
            thought="{% if m.reasoning_content %}{{ m.reasoning_content }}<|sep|>{% endif %}",
            end="<|sep|>" + _on("assistant", "<|over|>"),
        ),
        "",
    ),
    "closes the last turn otherwise": (template(end="{{ '<|over|>' if loop.last else '<|end|>' }}"), "reasoning"),
    "marks generation": (
        template(
            content=_on(
                "assistant",
                "{% generation %}{{ m.content }}{% for c in m.tool_calls or [] %}"
                "<call>{{ c.function | tojson }}</call>{% endfor %}<|end|>{% endgeneration %}",
                "{{ m.content }}<|end|>",
            ),
            calls="[]",
            end="",
        ),
        "reasoning",
    ),
    "marks results as generated": (
        template(
            content="{% if m.role in ('assistant', 'tool') %}{% generation %}{{ m.content }}{% endgeneration %}"
            "{% else %}{{ m.content }}{% endif %}",
            calls="[]",
        ),
        "reasoning call",
    ),
}


def tokenizer(quirk):
    result = tiny.tokenizer(chat_template=QUIRKS[quirk][0])
    result.add_tokens(MARKERS, special_tokens=True)
    return result


def model(kind=tiny.model):
    return kind(vocab_size=tiny.VOCABULARY + len(MARKERS))
