from abreast.guard.report import format_report as report  # noqa: F401  # SHIM
