"""The maximum input sizes. Each is well above practical use, and is checked before any work starts."""

MAX_BOXES = 1_000  # per image
MAX_ATTENTION_SLOTS = 256  # boxes per image that slot attention can distinguish
MAX_PIXELS = 250_000_000  # per image
MAX_CLASSES = 4_000
MAX_PREDICATES = 1_000
