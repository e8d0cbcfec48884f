"""Generation on a stock `vllm serve`, and keeping its weights those of the policy."""
