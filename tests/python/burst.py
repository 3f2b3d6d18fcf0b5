"""200 calls of mixed size, 20 at once, from one SDK with its default settings."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor

gateway, seed = sys.argv[1], int(sys.argv[2])
if seed % 2:
    import anthropic

    create = anthropic.Anthropic(base_url=gateway, api_key="shared").messages.create
else:
    import openai

    create = openai.OpenAI(base_url=f"{gateway}/v1", api_key="shared").chat.completions.create


def ask(words):
    create(model="m", max_tokens=100, messages=[{"role": "user", "content": "sim " * words}])


sizes = random.Random(seed).choices(range(50, 600), k=200)
with ThreadPoolExecutor(20) as pool:
    list(pool.map(ask, sizes))
