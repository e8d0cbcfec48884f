"""From prompts to scored completions, on one rank. Nothing here communicates with other ranks.

A `Source` (sources.py, tool_loop.py) turns prompts into completions. It gets their tokens from a `Generator`
(generator.py), which is the built-in sampler (scheduler.py) or a vLLM server (vllm_client.py). The `RewardManager`
(rewards.py) scores each group of completions that the source delivers.
"""
