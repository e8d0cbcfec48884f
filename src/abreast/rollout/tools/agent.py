from abreast.rollout.tool_loop import ToolSource as Agent  # SHIM
