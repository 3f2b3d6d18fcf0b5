"""Plain, streamed and failing calls from each SDK, with its default settings."""

import sys
import unittest

import anthropic
import openai

GATEWAY = sys.argv.pop(1)
MESSAGES = [{"role": "user", "content": "hello"}]
ANSWER = "[simulated answer]"


class Calls:
    """What holds for both SDKs."""

    def test_plain(self):
        self.assertEqual(self.ask("working"), ANSWER)

    def test_streamed(self):
        self.assertEqual(self.stream("working"), ANSWER)

    def test_models(self):
        self.assertIn("working", [model.id for model in self.client().models.list()])

    def test_the_upstreams_errors(self):
        with self.assertRaisesRegex(self.sdk.BadRequestError, "from upstream"):
            self.ask("wrong")
        with self.assertRaisesRegex(self.sdk.InternalServerError, "from upstream"):
            self.stream(self.broken)

    def test_the_gateways_errors(self):
        with self.assertRaisesRegex(self.sdk.NotFoundError, "no channel serves"):
            self.ask("unknown")
        with self.assertRaises(self.sdk.AuthenticationError):
            self.ask("working", key="a-strangers-key")
        with self.assertRaisesRegex(self.sdk.RateLimitError, "spend cap"):
            self.ask("working", key="key-of-bob")

    def test_a_timeout(self):
        with self.assertRaises(self.sdk.APIStatusError) as caught:
            self.ask("silent", extra_headers={"x-leeway-deadline": "1s"})
        self.assertEqual(caught.exception.status_code, 504)


class OpenAi(Calls, unittest.TestCase):
    sdk, broken = openai, "broken-a"

    def client(self, key="key-of-ann"):
        return openai.OpenAI(base_url=f"{GATEWAY}/v1", api_key=key)

    def ask(self, model, key="key-of-ann", **more):
        chat = self.client(key).chat.completions
        return chat.create(model=model, messages=MESSAGES, **more).choices[0].message.content

    def stream(self, model):
        chunks = self.client().chat.completions.create(model=model, messages=MESSAGES, stream=True)
        return "".join(chunk.choices[0].delta.content for chunk in chunks)


class Anthropic(Calls, unittest.TestCase):
    sdk, broken = anthropic, "broken-b"

    def client(self, key="key-of-ann"):
        return anthropic.Anthropic(base_url=GATEWAY, api_key=key)

    def ask(self, model, key="key-of-ann", **more):
        messages = self.client(key).messages
        return messages.create(model=model, messages=MESSAGES, max_tokens=9, **more).content[0].text

    def stream(self, model):
        with self.client().messages.stream(model=model, messages=MESSAGES, max_tokens=9) as stream:
            return "".join(stream.text_stream)


unittest.main()
