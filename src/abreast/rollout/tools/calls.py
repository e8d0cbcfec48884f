from abreast.rollout.tool_loop import find_main_thread_tool as needs_main_thread  # SHIM
