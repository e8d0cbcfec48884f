from abreast.data.formats import parse_message_fields as of_a_message  # noqa: F401  # SHIM
