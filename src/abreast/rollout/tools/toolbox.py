from abreast.rollout.tool_registry import ToolRegistry as Toolbox  # SHIM
