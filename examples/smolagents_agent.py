"""A smolagents agent whose code runs in a sandbox.

pip install ".[smolagents]" openai
export OPENAI_API_KEY=... OPENAI_MODEL=...    # and OPENAI_BASE_URL, for another provider
python examples/smolagents_agent.py "How many words has the pangram about the fox?"
"""

import os
import sys

from smolagents import CodeAgent, OpenAIModel, tool

from pinfold.smolagents import SandboxExecutor


@tool  # type: ignore[untyped-decorator]
def word_count(text: str) -> int:
    """Counts the words in a text.

    Args:
        text: any text
    """
    return len(text.split())


model = OpenAIModel(os.environ["OPENAI_MODEL"])
with CodeAgent(tools=[word_count], model=model, executor=SandboxExecutor()) as agent:
    print("Answer:", agent.run(sys.argv[1]))
