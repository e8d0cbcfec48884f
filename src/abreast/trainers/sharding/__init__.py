"""Reading `fsdp`, `fsdp_config` and `deepspeed`, or what an accelerate config file has put in their place."""
