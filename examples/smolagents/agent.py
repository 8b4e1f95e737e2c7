"""A smolagents CodeAgent whose code runs in hutch, through the library's own E2B executor."""
import os
import sys

from smolagents import CodeAgent, LogLevel, OpenAIModel


def main() -> None:
    if not all(os.environ.get(name) for name in ("E2B_DOMAIN", "OPENAI_BASE_URL", "MODEL")):
        sys.exit('Run eval "$(hutch env)", and set OPENAI_BASE_URL, OPENAI_API_KEY and MODEL.')
    with CodeAgent(
        tools=[],
        model=OpenAIModel(os.environ["MODEL"]),
        executor_type="e2b",
        executor_kwargs={"allow_internet_access": False},
        verbosity_level=LogLevel.ERROR,
    ) as agent:
        print(agent.run("What is the sum of the squares of 1 to 100?"))


if __name__ == "__main__":
    main()
