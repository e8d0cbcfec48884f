"""Methods that learn from judged answers: DPO, KTO and reward models."""
