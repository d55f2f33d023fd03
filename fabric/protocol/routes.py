"""The routes that every LLM server is assumed to have. A worker may declare others."""

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
EMBEDDINGS = "/v1/embeddings"
RERANK = "/v1/rerank"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
COUNT_TOKENS = "/v1/messages/count_tokens"
MODERATIONS = "/v1/moderations"
SPEECH = "/v1/audio/speech"
TRANSCRIPTIONS = "/v1/audio/transcriptions"
TRANSLATIONS = "/v1/audio/translations"
IMAGE_GENERATIONS = "/v1/images/generations"
IMAGE_EDITS = "/v1/images/edits"
IMAGE_VARIATIONS = "/v1/images/variations"
TOKENIZE = "/tokenize"
SCORE = "/score"

WITH_CHOICES = (CHAT, COMPLETIONS)
"""Where a reply is a list of `choices`, and an engine can be asked to continue one."""

JSON_REPLIES = (CHAT, COMPLETIONS, EMBEDDINGS, RERANK, RESPONSES, MESSAGES, COUNT_TOKENS, MODERATIONS)
"""Where a successful reply that is not an SSE stream must be JSON."""

METERED = (CHAT, COMPLETIONS, RESPONSES, MESSAGES, EMBEDDINGS)
"""Where tokens are estimated if the engine does not count them."""

TOKENIZING = (COUNT_TOKENS, TOKENIZE)
"""Where an engine runs only its tokenizer, so that a job needs no slot."""

UPLOADS = (TRANSCRIPTIONS, TRANSLATIONS, IMAGE_EDITS, IMAGE_VARIATIONS)
"""Where a request may be a multipart form."""

LLM_APIS = (*JSON_REPLIES, *UPLOADS, SPEECH, IMAGE_GENERATIONS)
"""Where `model` always names the model. A plain service may have a /tokenize or /score of its own."""

STANDARD = (*LLM_APIS, TOKENIZE, SCORE)
"""What a worker offers by default, and a gateway serves."""
