"""The three APIs of model servers: OpenAI's chat completions and Responses, and Anthropic's Messages."""
