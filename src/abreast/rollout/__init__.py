"""From prompts to scored completions, on one rank. Nothing here communicates."""
