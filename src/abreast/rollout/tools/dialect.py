from abreast.rollout.tool_parser import ToolParser as Dialect  # SHIM
