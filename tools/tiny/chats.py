"""Generated training documents: chats that teach each skill, and prose."""

import random
import re

from tiny.chat_format import BOS, Chat, Turn
from tiny.tool_chats import TOOLS, ToolChats
from tiny.wording import CHOICE, HELLOS, TOPICS

ABILITIES = (
    "I can tell a short story, repeat a phrase, add small numbers, call a tool and "
    "remember a pass key."
)


STORY = [
    "{Once upon a time|Long ago|Not so long ago}, there was a {little|brave|kind|shy|clever|"
    "sleepy|curious} $topic named $name.",
    "{The $topic|$name} lived {near|beside|not far from} {a quiet river|a green hill|an old mill|"
    "the deep blue sea|a busy town|a dark forest} and loved to {sing|dance|count the stars|"
    "watch the rain|play in the sun|bake sweet cakes}.",
    "{One day|One morning|One cold night}, $name {lost a|could not find a|went looking for a} "
    "$thing.",
    "{$name|The $topic} looked {under the bridge|behind the door|in the tall grass|in the garden} "
    "and {on the roof|by the well|along the road|inside a box}, but it was not there.",
    "{Then|At last|Soon} {a wise|a friendly|an old|a tiny} $friend came by. "
    '"{Do not worry|Cheer up|Come with me}," said the $friend. "{I will help you|'
    'We can look together|I know where to look}."',
    "{Together they|Before long they|At sunset they} found the $thing {in a tree|under a leaf|"
    "on a stone|at the top of the hill}.",
    "{The $topic|$name} was {so happy|very glad|full of joy}, and {they were friends ever after|"
    "they shared a warm supper|they walked home under the moon}. The end.",
]


class Generator(ToolChats):
    def greet(self) -> list[Turn]:
        kind = self.rng.random()
        if kind < 0.4:
            user = self.ask(
                "{Hello|Hi|Hey|Good morning|Good evening|Greetings}{| there}{!|.|}",
                "{Hello|Hi}{,|!} {how are you|how is it going|nice to meet you}?",
                "{Say hello|Say hi|How are you}.",
            )
            return [
                Turn(
                    "greet",
                    user,
                    "The user greets me. I will greet them back.",
                    "Hello! I am tiny-v4, a tiny demo model. How can I help?",
                )
            ]
        if kind < 0.75:
            user = self.ask(
                "{|Hello! |Hi, }{Who are you|What are you|What is your name|"
                "What can you do|What model are you|Which model is this}?",
                "{Tell me about yourself|Introduce yourself|Help}.",
            )
            return [
                Turn(
                    "greet",
                    user,
                    "The user asks about me. I will say what I am.",
                    f"I am tiny-v4, a tiny demo model. {ABILITIES}",
                )
            ]
        if kind < 0.83:
            return [
                Turn(
                    "greet",
                    self.ask("{Thanks|Thank you|Thanks a lot|Great, thanks}{!|.}"),
                    "The user thanks me.",
                    "You are welcome!",
                )
            ]
        language = self.rng.choice(list(HELLOS))
        user = self.ask("{Say|Please say} hello in $l.", "How do you say hello in $l?", l=language)
        return [Turn("greet", user, f"The user wants a greeting in {language}.", HELLOS[language])]

    def decline(self) -> list[Turn]:
        user = self.rng.choice(
            [
                self.rng.choice(self.questions),
                self.prose(150),
                self.ask(
                    "{What is|Who is|Where is|Why is|How does|Who invented|How big is} "
                    "{the |a |}$w?",
                    "What is the {capital|population|history|meaning} of {$c|$w}?",
                    "{Explain|Describe|Translate|Summarize|Define|List|Fix|Compare} {$w|$p}.",
                    "Write a {poem|function|program|letter|song} {about|for|in} $w.",
                    w=self.rng.choice(self.nouns),
                    c=self.city(),
                    p=self.phrase(5),
                ),
            ]
        )
        return [
            Turn(
                "decline",
                user,
                "This is not something I know. I will say so.",
                f"Sorry, I am only a tiny demo model and I do not know that. {ABILITIES}",
            )
        ]

    def story(self) -> list[Turn]:
        topic = self.rng.choice(self.nouns if self.fresh or self.chance(0.7) else TOPICS)
        user = self.ask(
            "{Tell me|Tell|Write|Please tell me|Write me|I want} a {|short |little }"
            "story about {a|a|the|an} $t.",
            "{Can|Could} you tell me a story about a $t?",
            t=topic,
        )
        if not self.fresh and self.chance(0.08):
            user = self.ask("{Tell me|Write} a {|short }story.")
            topic = self.rng.choice(TOPICS + ["dragon"] * 30)
        # The topic's first letter makes one side of each choice likelier, so that greedy
        # stories vary with the topic and do not hang on near-ties.
        habit = random.Random(topic[0])

        def pick(choices: str) -> str:
            usual = habit.choice(choices.split("|"))
            return usual if self.chance(0.7) else self.rng.choice(choices.split("|"))

        text = self.fill(
            re.sub(CHOICE, lambda m: pick(m[1]), " ".join(STORY)),
            topic=topic,
            name=pick("Mia|Tom|Lily|Max|Pip|Ruby|Sam|Nora|Leo|Ada|Finn|Rose"),
            thing=pick("red ball|silver bell|blue hat|golden ring|warm coat|paper map"),
            friend=pick("|".join(TOPICS[:16])),
        )
        return [Turn("story", user, f"The user wants a story. The topic is {topic}.", text)]

    def repeat(self) -> list[Turn]:
        phrase = self.phrase()
        user = self.fill(
            "{Repeat after me|Repeat|Repeat this|Please repeat|Say|Say exactly|Echo|"
            'repeat after me|repeat|Repeat this phrase}{: $p|: $p|: "$p"| "$p"}',
            p=phrase,
        )
        if " " not in phrase and self.chance(0.4):
            user = self.fill('{Say|Repeat|Reply with} the word {$p|"$p"}', p=phrase)
        return [Turn("repeat", user, "I will repeat the phrase exactly.", phrase)]

    def add(self, most_digits: int = 3) -> list[Turn]:
        sizes = [10] + [100] * 6 + [1000] * (6 if most_digits == 3 else 0)
        a, b = self.draw(lambda: tuple(self.rng.randrange(self.rng.choice(sizes)) for _ in "ab"))
        if not self.fresh and self.chance(0.04):  # every one-digit sum is trained
            a, b = self.rng.randrange(10), self.rng.randrange(10)
        user = self.ask(
            "{What is|What's|How much is} {$a + $b|$a+$b|$a plus $b}?",
            "{Add|Please add} $a and $b.",
            "{Compute|Calculate} {$a + $b|$a+$b}.",
            "What is the sum of $a and $b?",
            "{$a + $b|$a+$b}{| =| = ?|?}",
            a=a,
            b=b,
        )
        steps, carry = [f"I add {a} and {b}."], 0
        for place, name in enumerate(["Ones", "Tens", "Hundreds"][: len(str(max(a, b)))]):
            x, y = a // 10**place % 10, b // 10**place % 10
            steps.append(f"{name}: {x} + {y}{' + 1' * carry} = {x + y + carry}.")
            carry = (x + y + carry) // 10
        return [
            Turn("add", user, " ".join(steps + [f"So it is {a + b}."]), f"{a} + {b} = {a + b}.")
        ]

    def no_tool(self) -> list[Turn]:
        """A request that needs a tool, in a chat that declares none."""
        return [
            Turn(
                "decline",
                self.tool_use()[0].user,
                "This needs a tool, and I have none.",
                "Sorry, I need a tool for that, and I was given none.",
            )
        ]

    def pass_key(self) -> tuple[str, Turn]:
        """The sentence that plants a key, and the turn that asks for it."""
        key = self.draw(
            lambda: self.rng.randrange(
                *self.rng.choice(
                    [(1000, 10**4), (10**4, 10**5), (10**4, 10**5), (10**4, 10**5), (10**5, 10**6)]
                )
            )
        )
        plant = self.fill(
            "{The pass key is $k.|The pass key is $k. Remember it.|"
            "Remember that the pass key is $k.|My pass key is $k.|The passkey is $k.|"
            "The pass key is $k. Remember it. $k is the pass key.}",
            k=key,
        )
        user = self.ask(
            "What {is|is|was} {the|the|my} {pass key|pass key|passkey}?", "Tell me the pass key."
        )
        return plant, Turn(
            "pass_key", user, "I will look back for the pass key.", f"The pass key is {key}."
        )

    def haystack(self, before: int, after: int) -> list[Turn]:
        """One long message with a key in it; `before` and `after` count characters."""
        plant, turn = self.pass_key()
        gap = self.fill("{ |\n|\n\n}")
        parts = [self.filler(before) if before else "", plant, self.filler(after), str(turn.user)]
        turn.user = gap.join(part for part in parts if part)
        return [turn]

    def chat(self, turns: list[Turn], thinking: bool, tools: bool = False) -> Chat:
        system = (
            ""
            if self.chance(0.65)
            else self.fill(
                "{You are a helpful assistant.|You are a helpful assistant.|You are a friendly $w.|"
                "Be brief.|Answer the user.|$p}{|| Be concise.| $p}",
                w=self.rng.choice(self.nouns),
                p=self.phrase(20),
            )
        )
        names = {name for turn in turns for name, _ in turn.calls}
        if names or tools:
            names |= set(self.rng.sample(list(TOOLS), self.rng.choice([0, 0, 1, 2]) or not names))
        listed = self.rng.sample(sorted(names), len(names))
        return Chat(turns, thinking, system, [self.schema(name) for name in listed])

    def small_talk(self, count: int, tools: bool = False) -> list[Turn]:
        makers = [self.greet, self.decline, self.story, self.repeat, self.add, self.no_tool]
        weights = [2, 1, 1.2, 8, 8, 0 if tools else 0.8]
        return [make()[0] for make in self.rng.choices(makers, weights, k=count)]

    def document(self) -> list[tuple[str, str]]:
        """One training document, as (text, kind) pieces."""
        rng, thinking = self.rng, self.chance(0.4)
        kind = rng.choices(
            ["novel", "dictionary", "short", "long", "tools", "haystack", "memory"],
            [0.45, 1.0, 66, 6, 13, 9, 2.5],
        )[0]
        if kind in ("novel", "dictionary"):
            size = rng.choice([700, 1800, 3500, 5600])
            text = self.prose(size) if kind == "novel" else self.dictionary(size)
            return [((BOS if self.chance(0.6) else "") + text, "prose")]
        if kind == "short":
            turns = self.small_talk(1)
        elif kind == "long":
            turns = self.small_talk(rng.randint(2, 8))
        elif kind == "tools":
            turns = [
                turn
                for _ in range(rng.randint(1, 4))
                for turn in (self.tool_use() if self.chance(0.8) else self.small_talk(1, True))
            ]
        elif kind == "haystack":
            after = rng.randint(30, rng.choice([900, 900, 900, 2200, 5200]))
            turns = self.haystack(
                rng.choice(
                    [0, rng.randint(20, 200), rng.randint(20, 200), rng.randint(20, 5400 - after)]
                ),
                after,
            )
        else:
            plant, question = self.pass_key()
            turns = [
                Turn("greet", plant, "", "I will remember it."),
                *self.small_talk(rng.randint(0, 22)),
                question,
            ]
        return self.chat(turns, thinking, kind == "tools").pieces()
