"""Programs that every contender can run. Each defines `work()`."""

COMPUTE = {
    "calls": """
def fib(n):
    return n if n < 2 else fib(n - 1) + fib(n - 2)
def work():
    return fib(22)
""",
    "loop": """
def work():
    total = 0
    for i in range(200_000):
        total += i * i % 7
    return total
""",
    "dict": """
def work():
    counts = {}
    for i in range(50_000):
        key = "k" + str(i % 5000)
        counts[key] = counts.get(key, 0) + i
    return sum(counts.values())
""",
    "JSON and regex": """
import json
import re
def work():
    rows = [{"id": i, "name": "user" + str(i), "tags": ["a", "b"]} for i in range(10_000)]
    text = json.dumps(rows)
    return len(json.loads(text)) + len(re.findall("user[0-9]+", text))
""",
}
