"""What one request may hold. Each is well above real use."""

MAX_PROMPTS = 2048
MAX_CHOICES = 128
MAX_STOPS = 128
MAX_STOP_LENGTH = 1000
MAX_BAD_WORDS = 4096
MAX_LISTED_IDS = 2**19  # in `allowed_token_ids`: twice the largest vocabulary in use
MAX_INFILL_FILES = 1024
MAX_PROMPT_SCORES = 2**20  # of one prompt: its tokens, and the alternatives that are reported for each
MAX_REPEATED = 2**22  # prompt tokens and their alternatives that a reply repeats, for the choices after the first
MAX_IMAGES = 128
MAX_REQUEST_PIXELS = 2**28  # over all its images
MAX_FETCHED_BYTES = 32 * 2**20  # over all its remote images
FETCH_SECONDS = 10  # likewise
MAX_REDIRECTS = 5  # for one image
MAX_MESSAGES = 16384
MAX_TOOLS = 1024
MAX_SCHEMA_LENGTH = 256 * 1024  # characters, over all that one request asks to have enforced
MAX_TEXT_LENGTH = 2**21  # characters tokenized at once, each of which takes a hundred bytes or more meanwhile
TEXT_PER_TOKEN = 16  # a long context raises that to so many characters for each of its tokens
MAX_JSON_ITEMS = 2**19  # objects, arrays and members of objects
MAX_NESTING = 200  # fixed by the JSON parser
