from abreast.data.fields import Message as Message  # SHIM
from abreast.data.fields import canonical_role as role_of  # SHIM
from abreast.data.fields import parse_messages as messages  # SHIM
from abreast.data.fields import parse_text_or_messages as text_or_messages  # SHIM
