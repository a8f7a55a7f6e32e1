"""Generated turns that call tools and answer from their results."""

import json
from typing import Any, NamedTuple

from tiny.chat_format import Turn
from tiny.wording import Wording

TOOLS = {  # name: (descriptions, parameter types)
    "get_weather": (
        "{Get the|Look up the|Returns the} {weather|current weather|weather forecast}"
        "{ for a city| in a given city| for a location|}{.|}",
        {"city": "string", "days": "integer"},
    ),
    "get_time": ("{Get|Tell} the {local|current} time{ in a city|}{.|}", {"city": "string"}),
    "multiply": ("{Multiply two numbers|Compute a product}{.|}", {"a": "integer", "b": "integer"}),
    "search": ("{Search the web|Search for a phrase|Look something up}{.|}", {"query": "string"}),
    "read_file": ("{Read a file|Return the contents of a file}{.|}", {"path": "string"}),
    "set_light": (
        "{Turn a light on or off|Switch a light}{.|}",
        {"room": "string", "on": "boolean"},
    ),
}


class Exchange(NamedTuple):
    """A request, and for each call that it needs: the arguments, the result, what is then said."""

    user: str
    arguments: list[dict[str, Any]]
    results: list[str]
    said: list[str]


class ToolChats(Wording):
    def local_time(self, cities: list[str]) -> Exchange:
        rng, where = self.rng, " and ".join(cities)
        user = self.ask("{What time is it|What is the time|What's the time} in $c?", c=where)
        times = [f"{rng.randrange(24)}:{rng.randrange(60):02}" for _ in cities]
        results = [rng.choice([t, json.dumps({"time": t})]) for t in times]
        said = [f"It is {t} in {city}." for t, city in zip(times, cities, strict=True)]
        return Exchange(user, [{"city": city} for city in cities], results, said)

    def forecast(self, city: str) -> tuple[str, str]:
        """A result of get_weather, and what is said of it."""
        rng = self.rng
        t, sky = (
            rng.randint(-9, 39),
            self.fill(
                "{||||||light |mostly |partly |heavy }{sunny|cloudy|rainy|windy|foggy|snowy|"
                "clear|stormy|rain|snow|overcast|$w}",
                w=rng.choice(self.words),
            ),
        )
        facts: list[tuple[str, object]] = [
            (self.fill("{temperature|temperature|temp|temp_c|celsius}"), t),
            (self.fill("{sky|condition|conditions|weather|forecast}"), sky),
        ]
        facts += [("city", city)] * self.chance(0.2)
        shuffled = dict(rng.sample(facts, len(facts)))
        result = rng.choice(
            [
                json.dumps(shuffled, ensure_ascii=False),
                json.dumps(shuffled, ensure_ascii=False, separators=(",", ":")),
                self.fill("{$s, $t degrees|$t degrees and $s|$s, $t°C|$t C, $s}", s=sky, t=t),
            ]
        )
        return result, f"It is {sky} and {t} degrees in {city}."

    def weather(self, cities: list[str], days: int) -> Exchange:
        where = " and ".join(cities)
        span = " {for the next|for|over the next} $d days" if days else "{|| today| now}"
        user = self.ask(
            "{What is|What's|How is} the weather {|like }in $c" + span + "?",
            "{Get|Check|Tell me|Give me} the {weather|forecast} {in|for} $c" + span + ".",
            "Weather in $c" + span + "?",
            c=where,
            d=days,
        )
        arguments: list[dict[str, Any]] = [
            {"city": city} | ({"days": days} if days else {}) for city in cities
        ]
        results, said = zip(*map(self.forecast, cities), strict=True)
        return Exchange(user, arguments, list(results), list(said))

    def product(self) -> Exchange:
        a, b = (self.rng.randrange(2, 10 ** self.rng.randint(1, 3)) for _ in "ab")
        user = self.ask("{What is|What's} $a {times|*|x} $b?", "Multiply $a {by|and} $b.", a=a, b=b)
        return Exchange(user, [{"a": a, "b": b}], [str(a * b)], [f"The product is {a * b}."])

    def light(self) -> Exchange:
        rng = self.rng
        room = self.fill("{kitchen|bedroom|hall|garden|office|$w|$w}", w=rng.choice(self.nouns))
        state = rng.choice(["on", "off"])
        user = self.ask(
            "{Turn|Switch|Please turn} {$s the $r light|the $r light $s}.", s=state, r=room
        )
        arguments, results = [{"room": room, "on": state == "on"}], [self.fill("{ok|done|true}")]
        return Exchange(user, arguments, results, [f"The {room} light is {state}."])

    def lookup(self, name: str) -> Exchange:
        rng = self.rng
        if name == "search":
            key, value = "query", self.phrase(4)
            user = self.fill(
                '{Search for|Search the web for|Look up|search for} {$v|"$v"}', v=value
            )
        else:
            key, value = (
                "path",
                self.fill(
                    "{||src/|docs/|./|$d/}$w.{txt|md|c|py|json}",
                    d=rng.choice(self.nouns),
                    w=rng.choice(self.words),
                ),
            )
            user = self.ask("{Read|Open|Show me|Please read} {the file |}$v", v=value)
        result = self.phrase(8)
        return Exchange(user, [{key: value}], [result], [f"The tool says: {result}"])

    def exchange(self, name: str, count: int | None) -> Exchange:
        if name in ("get_weather", "get_time"):
            cities = [self.city() for _ in range(count or self.rng.choice([1, 2]))]
            days = self.rng.choice([0, self.rng.randint(1, 14)])
            return self.local_time(cities) if name == "get_time" else self.weather(cities, days)
        if name == "multiply":
            return self.product()
        return self.light() if name == "set_light" else self.lookup(name)

    def tool_use(self, name: str | None = None, count: int | None = None) -> list[Turn]:
        """A turn that calls a tool once or twice, and the turn that answers from the results."""
        name = name or self.rng.choice(list(TOOLS) + ["get_weather"] * 4 + ["get_time"])
        user, arguments, results, said = self.exchange(name, count)
        suffix = "_two" if len(arguments) == 2 else ""
        return [
            Turn(
                "call" + suffix,
                user,
                f"I will call {name}.",
                calls=[(name, each) for each in arguments],
            ),
            Turn("result" + suffix, results, "I will answer from the result.", " ".join(said)),
        ]

    def schema(self, name: str) -> dict[str, Any]:
        description, types = TOOLS[name]
        described = self.chance(0.4)
        properties = {
            key: {"type": kind}
            | (
                {
                    "description": self.fill(
                        "{The $k|The $k to use|Name of the $k|$p}", k=key, p=self.phrase(5)
                    )
                }
                if described
                else {}
            )
            for key, kind in types.items()
        }
        parameters: dict[str, Any] = {"type": "object", "properties": properties}
        if self.chance(0.8):
            parameters["required"] = [key for key in types if key != "days"]
        schema = {"name": name, "description": self.fill(description), "parameters": parameters}
        if self.chance(0.1):
            del schema["description"]
        return schema
