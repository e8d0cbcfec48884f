from abreast.rollout.tool_registry import BlankRows as BlankRows  # SHIM
from abreast.rollout.tool_registry import ToolPromptPreprocessor as Tasks  # SHIM
