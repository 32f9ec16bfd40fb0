"""Build the package's synonym tables from WordNet 3.0 (Debian's `wordnet-base`).

    python scripts/build_synonyms.py [WORDNET_FOLDER] [--out FOLDER]

Each table is sorted lines of a key, a tab and words. `all_synonyms` has the keys "LEMMA POS", for the lemmas
of all its senses, and "FORM POS base", for morphy's exceptions. `common_synonyms` has a key for each
inflected word, so that the package needs no grammar.
"""

import argparse
import gzip
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

PARTS_OF_SPEECH = {"n": "noun", "v": "verb", "a": "adj", "r": "adv"}

# WordNet counts lemmas, not forms. These rough shares of a lemma's uses decide between a word's readings,
# so that "saw" is the past of "see" and "building" is a noun.
FORM_SHARES = {
    "n": {"base": 0.7, "plural": 0.3},
    "v": {"base": 0.35, "third": 0.08, "ing": 0.12, "past": 0.25, "participle": 0.2},
    "a": {"base": 0.9, "er": 0.05, "est": 0.05},
    "r": {"base": 1.0},
}
# As shares of the uses of a word's first sense: what makes a sense common, and the least that is considered.
COMMON_SHARE, LEAST_SHARE = 1 / 2, 1 / 8
AVOIDED_USAGES = {"obscenity", "ethnic_slur", "disparagement", "slang", "archaism", "trade_name", "acronym"}


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


FUNCTION_WORDS = words("""
    a an the this that these those each every either neither some any no none all both half few fewer many
    much more most less least several enough such other others another own same i me my mine myself we us
    our ours ourselves you your yours yourself yourselves he him his himself she her hers herself it its
    itself they them their theirs themselves who whom whose which what whatever whichever whoever someone
    somebody something anyone anybody anything everyone everybody everything nobody nothing somewhere
    anywhere everywhere nowhere be am is are was were been being have has had having do does did done doing
    can cannot could may might must shall should will would ought about above according across after against
    along amid among amongst around as at before behind below beneath beside besides between beyond by
    despite down during except for from in inside into like near of off on onto opposite out outside over
    past per since through throughout till to toward towards under underneath unlike until up upon versus
    via with within without and or but nor so yet if because although though unless whereas whether while
    whilst than then when whenever where wherever why how however thus hence therefore here there not never
    ever also too very just only even still now again once else away back well rather quite yes zero one
    ones two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen
    seventeen eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety hundred hundreds
    thousand thousands million millions billion billions
""")

# WordNet lists irregular forms without saying which is which, and leaves out those that equal the base.
IRREGULAR_VERBS = {
    forms[0]: (forms[1], forms[-1])
    for entry in words("""
        arise/arose/arisen awake/awoke/awoken bear/bore/borne beat/beat/beaten begin/began/begun bend/bent
        bet/bet bid/bid bind/bound bite/bit/bitten bleed/bled blow/blew/blown break/broke/broken breed/bred
        bring/brought build/built burst/burst buy/bought cast/cast catch/caught choose/chose/chosen
        cling/clung come/came/come cost/cost creep/crept cut/cut deal/dealt dig/dug draw/drew/drawn
        drink/drank/drunk drive/drove/driven eat/ate/eaten fall/fell/fallen feed/fed feel/felt fight/fought
        find/found flee/fled fling/flung fly/flew/flown forbid/forbade/forbidden forget/forgot/forgotten
        forsake/forsook/forsaken freeze/froze/frozen get/got give/gave/given go/went/gone grind/ground
        grow/grew/grown hang/hung hear/heard hide/hid/hidden hit/hit hold/held hurt/hurt keep/kept
        kneel/knelt know/knew/known lay/laid lead/led leave/left lend/lent let/let lie/lay/lain light/lit
        lose/lost make/made mean/meant meet/met pay/paid put/put quit/quit read/read rid/rid
        ride/rode/ridden ring/rang/rung rise/rose/risen run/ran/run say/said see/saw/seen seek/sought
        sell/sold send/sent set/set shake/shook/shaken shed/shed shine/shone shoot/shot show/showed/shown
        shrink/shrank/shrunk shut/shut sing/sang/sung sink/sank/sunk sit/sat slay/slew/slain sleep/slept
        slide/slid slit/slit speak/spoke/spoken speed/sped spend/spent spin/spun split/split spread/spread
        spring/sprang/sprung stand/stood steal/stole/stolen stick/stuck sting/stung strike/struck
        swear/swore/sworn sweep/swept swim/swam/swum swing/swung take/took/taken teach/taught tear/tore/torn
        tell/told think/thought throw/threw/thrown thrust/thrust wake/woke/woken wear/wore/worn weep/wept
        win/won wind/wound write/wrote/written burn/burned dream/dreamed lean/leaned leap/leaped
        learn/learned pass/passed prove/proved smell/smelled spell/spelled spill/spilled spoil/spoiled
        work/worked
    """)
    if (forms := entry.split("/"))
}
VERB_PREFIX = re.compile("be|broad|for|fore|in|mis|off|out|over|par|re|tele|type|un|under|up|with")
PREFIXED_BUT_REGULAR = words("relay behave belie")
IRREGULAR_PLURALS = dict(
    entry.split("/")
    for entry in words("""
        child/children foot/feet tooth/teeth goose/geese mouse/mice ox/oxen criterion/criteria
        phenomenon/phenomena stimulus/stimuli nucleus/nuclei human/humans brother/brothers photo/photos
        piano/pianos auto/autos studio/studios radio/radios stomach/stomachs monarch/monarchs epoch/epochs
    """)
)
# Nouns whose plural no rule gives, or that have none.
NO_PLURAL = re.compile(
    r"(sheep|deer|fish|craft|people|police|cattle|swine|offspring|folk|personnel|data|media|information|advice"
    r"|equipment|knowledge|furniture|clothing|evidence|ware|shaman|talisman|[^s]s|iz|o)$"
)


@dataclass(frozen=True)
class Synset:
    counts: dict[str, int]  # Each lemma, in WordNet's letter case, and how often it is tagged in this sense.
    avoided: bool

    def count(self, lemma: str) -> int:
        return sum(count for name, count in self.counts.items() if name.lower() == lemma)


Senses = dict[tuple[str, str], list[Synset]]  # By lemma and part of speech, most used first.
Exceptions = dict[tuple[str, str], list[str]]  # By base form and part of speech: its irregular forms.


def read_records(path: Path) -> Iterator[list[str]]:
    """The fields of each line, without the licence, adjectives' position markers and glosses."""
    for line in re.sub(r"\((a|p|ip)\)", "", path.read_text("ascii")).splitlines():
        if not line.startswith(" "):
            yield line.partition(" | ")[0].split()


def read_senses(folder: Path) -> Senses:
    """Join the index, the synsets and the tag counts; wndb(5WN) and senseidx(5WN) give the formats."""
    tagged = {key: int(count) for key, _, count in read_records(folder / "cntlist.rev")}
    data = {
        pos: {fields[0]: fields for fields in read_records(folder / f"data.{name}")}
        for pos, name in PARTS_OF_SPEECH.items()
    }

    def synset(fields: list[str]) -> Synset:
        end = 4 + 2 * int(fields[3], 16)
        pointers = [fields[end + 1 + 4 * i : end + 3 + 4 * i] for i in range(int(fields[end]))]
        head = ":"
        if fields[2] == "s":
            leader = data["a"][next(offset for symbol, offset in pointers if symbol == "&")]
            head = f"{leader[4].lower()}:{int(leader[5], 16):02}"
        kind = f"{'nvars'.index(fields[2]) + 1}:{fields[1]}"
        counts = {
            lemma: tagged.get(f"{lemma.lower()}%{kind}:{int(lex_id, 16):02}:{head}", 0)
            for lemma, lex_id in zip(fields[4:end:2], fields[5:end:2], strict=True)
        }
        usages = {data["n"].get(offset, fields)[4] for symbol, offset in pointers if symbol == ";u"}
        return Synset(counts, avoided=bool(usages & AVOIDED_USAGES))

    return {
        (fields[0], pos): [synset(data[pos][offset]) for offset in fields[-int(fields[2]) :]]
        for pos, name in PARTS_OF_SPEECH.items()
        for fields in read_records(folder / f"index.{name}")
        if "_" not in fields[0]
    }


def read_exceptions(folder: Path) -> Exceptions:
    exceptions = defaultdict(list)
    for pos, name in PARTS_OF_SPEECH.items():
        for form, *bases in read_records(folder / f"{name}.exc"):
            for base in bases:
                exceptions[base, pos].append(form)
    return dict(exceptions)


def add_s(word: str) -> str:
    if re.search("[^aeiou]y$", word):
        return word[:-1] + "ies"
    return word + ("es" if re.search("(s|x|z|ch|sh)$", word) else "s")


def add_ending(word: str, ending: str, listed: list[str]) -> str:
    """Spell a regular -ed, -ing, -er or -est form. WordNet lists the longer words that double a letter."""
    for doubled in (word + word[-1] + ending, word + "k" + ending):
        if doubled in listed:
            return doubled
    if re.fullmatch("(qu|[^aeiou])*[aeiou][^aeiouwxy]", word):
        return word + word[-1] + ending
    if word + ending in listed:
        return word + ending
    if ending == "ing":
        return re.sub("(?<![eoy])e$", "", re.sub("ie$", "y", word)) + ending
    return re.sub("(?<=[^aeiou])y$", "i", word).removesuffix("e") + ending


def noun_forms(noun: str, listed: list[str]) -> dict[str, str]:
    if noun in IRREGULAR_PLURALS:
        return {"plural": IRREGULAR_PLURALS[noun]}
    if listed:  # Latin and Greek plurals are often rarer than the regular ones, so neither is safe.
        native = [form for form in listed if form.endswith(("ves", "oes", "ses", "zes", "children"))]
        return {"plural": native[0]} if native else {}
    if NO_PLURAL.search(noun):
        return {}
    return {"plural": noun[:-3] + "men" if noun.endswith("man") else add_s(noun)}


def verb_forms(verb: str, listed: list[str]) -> dict[str, str]:
    third = verb + "es" if re.search("(go|do|echo|veto)$", verb) else add_s(verb)
    forms = {
        "third": next((form for form in listed if form.endswith("es")), third),
        "ing": add_ending(verb, "ing", listed),
    }
    for cut in range(1 if verb in PREFIXED_BUT_REGULAR else len(verb)):
        prefix, stem = verb[:cut], verb[cut:]
        if stem in IRREGULAR_VERBS and (not prefix or VERB_PREFIX.fullmatch(prefix)):
            past, participle = IRREGULAR_VERBS[stem]
            if prefix and stem == "get":
                participle = "gotten"
            return forms | {"past": prefix + past, "participle": prefix + participle}
    past = add_ending(verb, "ed", listed)
    if set(listed) <= {past, *forms.values()}:
        return forms | {"past": past, "participle": past}
    return forms


def adjective_forms(adjective: str, listed: list[str]) -> dict[str, str]:
    """Only short adjectives, and those that WordNet lists, take -er and -est."""
    forms = {ending: add_ending(adjective, ending, listed) for ending in ("er", "est")}
    if listed:
        return forms if set(forms.values()) == set(listed) else {}
    short = re.fullmatch("[^aeiouy]*[aeiou]+[^aeiouy]+e?", adjective) and not adjective.endswith("ed")
    return forms if short else {}


def inflect(lemma: str, pos: str, exceptions: Exceptions) -> dict[str, str]:
    """The forms of a lemma that are certain, by the names in `FORM_SHARES`."""
    rule = {"n": noun_forms, "v": verb_forms, "a": adjective_forms}.get(pos)
    return {"base": lemma} | (rule(lemma, exceptions.get((lemma, pos), [])) if rule else {})


def is_plain_word(lemma: str, synset: Synset) -> bool:
    """Not a name, a function word, or an abbreviation of another lemma of the synset."""
    if not re.fullmatch("[a-z]{3,}", lemma) or not re.search("[aeiou]|.y", lemma) or lemma in FUNCTION_WORDS:
        return False
    for other in synset.counts:
        initials = "".join(part[:1] for part in re.split("[_-]", other.lower()))
        clipped = len(lemma) <= 4 and other.startswith(lemma) and len(other) > len(lemma) + 2
        if lemma in (initials, other.lower().replace(".", "")) and other != lemma:
            return False
        if clipped and other.isalpha() and synset.counts[lemma] < max(synset.counts[other], 1):
            return False
    return True


def common_lemmas(lemma: str, pos: str, senses: Senses) -> list[str]:
    """The best rank of a lemma's synonyms: its common senses first, then words tagged in the shared sense."""

    def has_share(word: str, synset: Synset, share: float) -> bool:
        first = senses[word, pos][0]
        return synset == first or synset.count(word) >= max(2, share * first.count(word))

    ranked = defaultdict(list)
    for synset in senses[lemma, pos]:
        if lemma not in synset.counts or synset.avoided or not has_share(lemma, synset, LEAST_SHARE):
            continue
        for other, count in synset.counts.items():
            if other != lemma and is_plain_word(other, synset):
                usual = has_share(other, synset, COMMON_SHARE)
                if usual or count:
                    ranked[has_share(lemma, synset, COMMON_SHARE), count > 0, usual].append(other)
    return ranked[max(ranked)] if ranked else []


def common_table(senses: Senses, exceptions: Exceptions) -> dict[str, list[str]]:
    readings: dict[str, list[tuple[float, str, str, list[str]]]] = defaultdict(list)
    names = set()
    for (lemma, pos), synsets in senses.items():
        if not lemma.isalpha():
            continue
        uses = sum(synset.count(lemma) for synset in synsets)
        if any(lemma not in s.counts for s in synsets) and sum(s.counts.get(lemma, 0) for s in synsets) < 3:
            names.add((lemma, pos))  # "john" is a name more often than a toilet.
        forms = inflect(lemma, pos, exceptions)
        for word in dict.fromkeys(forms.values()):
            slots = [slot for slot, form in forms.items() if form == word]
            # Among untagged words, the one with more senses is the more used.
            weight = (uses + len(synsets) / 10) * sum(FORM_SHARES[pos][slot] for slot in slots)
            readings[word].append((weight, lemma, pos, slots))
        for word in set(exceptions.get((lemma, pos), [])) - set(forms.values()):
            readings[word].append((uses * min(FORM_SHARES[pos].values()), lemma, pos, []))

    table = {}
    for word, options in readings.items():
        _, lemma, pos, slots = max(options)
        if len(word) < 3 or {word, lemma} & FUNCTION_WORDS or (lemma, pos) in names:
            continue
        found: list[str] = []
        for other in common_lemmas(lemma, pos, senses):
            forms = inflect(other, pos, exceptions)
            # "bought" is a past and a participle, so its synonym must be one word that is both.
            matches = {forms.get(slot, "") for slot in slots}
            if len(matches) == 1:
                found += matches - {"", word} - FUNCTION_WORDS
        table[word] = found
    return table


def plain_table(senses: Senses, exceptions: Exceptions) -> dict[str, list[str]]:
    table = defaultdict(list)
    for (lemma, pos), synsets in senses.items():
        table[f"{lemma} {pos}"] = [name.lower() for s in synsets for name in s.counts if "_" not in name]
    for (base, pos), forms in exceptions.items():
        for form in forms:
            if "_" not in form:
                table[f"{form} {pos} base"].append(base)
    return table


def write_table(path: Path, table: dict[str, list[str]]) -> None:
    lines = sorted(f"{key}\t{' '.join(dict.fromkeys(found))}\n" for key, found in table.items() if found)
    path.write_bytes(gzip.compress("".join(lines).encode("ascii"), mtime=0))
    print(f"{path}: {len(lines):,} keys")


def main() -> None:
    parser = argparse.ArgumentParser(description="Build the synonym tables from WordNet 3.0.")
    parser.add_argument("wordnet", nargs="?", type=Path, default=Path("/usr/share/wordnet"))
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "perturbprop/inputs/data")
    args = parser.parse_args()
    if not (args.wordnet / "data.noun").exists():
        parser.error(f"{args.wordnet} has no WordNet database: install wordnet-base, or give its folder.")
    senses, exceptions = read_senses(args.wordnet), read_exceptions(args.wordnet)
    write_table(args.out / "all_synonyms.tsv.gz", plain_table(senses, exceptions))
    write_table(args.out / "common_synonyms.tsv.gz", common_table(senses, exceptions))
    lines = (args.wordnet / "data.adv").read_text("ascii").splitlines()
    licence = [re.sub(r"^ +\d+", "", line).strip() for line in takewhile(lambda line: line[0] == " ", lines)]
    (args.out / "WORDNET_LICENSE").write_text("\n".join(licence) + "\n", "ascii")


if __name__ == "__main__":
    main()
