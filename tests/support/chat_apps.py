"""Apps with habits that are good or bad for a prompt cache."""

import re

HABITS = ("steady", "timestamp", "user_name", "shuffled_tools", "short_memory", "one_shot", "tiny")
TOKEN = re.compile(rb" ?[a-z]{1,6}|.", re.DOTALL)


class App:
    """Writes conversations. Each call also gives the prompt it would be without its bad habit."""

    def __init__(self, habit, rng, scale=1):
        self.habit, self.rng, self.scale = habit, rng, scale
        self.words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 9))) for _ in range(500)]
        self.system = "" if habit == "tiny" else self.prose(scale * rng.choice([30, 200, 800]))
        self.drift_at = rng.choice([0, rng.randrange(len(self.system) + 1)])
        count = rng.randint(3, 10) if habit == "shuffled_tools" or rng.random() < 0.3 else 0
        self.tools = [] if habit == "tiny" else [self.tool() for _ in range(count)]
        self.turns = {"one_shot": 1, "tiny": 1}.get(habit, 8)

    def prose(self, words):
        ends = self.rng.choices([" ", ", ", ". "], [12, 1, 1], k=words)
        return "".join(self.rng.choice(self.words) + end for end in ends)

    def tool(self):
        function = {"name": self.rng.choice(self.words), "description": self.prose(40)}
        return {"type": "function", "function": function | {"parameters": {"type": "object"}}}

    def say(self, role):
        words = 2 if self.habit == "tiny" else min(int(self.rng.lognormvariate(4.3, 0.9)) + 3, 700)
        return {"role": role, "content": self.prose(self.scale * words)}

    def call(self, history, user, now):
        drift = {"timestamp": f" It is {now:.3f}. ", "user_name": f" Help {user}. "}
        system = self.system[: self.drift_at] + drift.get(self.habit, "")
        system += self.system[self.drift_at :]
        tools = self.tools
        if self.habit == "shuffled_tools":
            tools = self.rng.sample(tools, len(tools))
        kept = history[-5:] if self.habit == "short_memory" else history
        return body(system, tools, kept), body(self.system, self.tools, history)


def body(system, tools, history):
    leading = [{"role": "system", "content": system}] if system else []
    return {"messages": leading + history, "tools": tools}
