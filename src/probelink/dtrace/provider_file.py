"""Parses a provider file: its providers, probes, typedefs and stability pragmas."""

from dataclasses import dataclass, field

from probelink.dtrace import limits, symbols
from probelink.dtrace.declarations import GNU_EXTENSION_KEYWORDS, DeclarationParser, Parameter
from probelink.dtrace.symbols import ATTRIBUTE_FIELDS, DEPENDENCY_CLASSES, PROVIDER_COMPONENTS, STABILITY_LEVELS
from probelink.dtrace.tokens import Token, TokenCursor, tokenize_source
from probelink.formats import dof

PRIVATE_STABILITY = STABILITY_LEVELS.index("Private")
DEFAULT_ATTRIBUTE = (PRIVATE_STABILITY, PRIVATE_STABILITY, DEPENDENCY_CLASSES.index("Unknown"))
# A declaration that starts with one of these keywords, or with a type, does not affect the header.
IGNORED_DECLARATION_KEYWORDS = ("extern", "inline", "static", "self", "this", "translator")
IGNORED_PRAGMAS = ("binding", "depends_on", "ident", "option")


@dataclass
class ProbeDeclaration:
    name: Token  # the identifier in the source, which has `__` for each dash
    parameters: list[Parameter]

    @property
    def argument_types(self) -> list[str]:
        return [parameter.symbol_type for parameter in self.parameters]


@dataclass
class ProviderDeclaration:
    name: Token
    probes: dict[str, ProbeDeclaration] = field(default_factory=dict)
    attributes: dict[str, dof.Attribute] = field(
        default_factory=lambda: dict.fromkeys(PROVIDER_COMPONENTS, DEFAULT_ATTRIBUTE)
    )


class ProviderFileParser:
    """Collects the providers of one or more files. A typedef in one file is visible in the files parsed after it."""

    def __init__(self) -> None:
        self.declaration_parser = DeclarationParser()
        self.providers: dict[str, ProviderDeclaration] = {}

    def parse_file(self, text: str, filename: str) -> None:
        root, pragmas = tokenize_source(text, filename)
        cursor = TokenCursor(root)
        while cursor.has_tokens():
            self.parse_declaration(cursor, filename)
        for pragma in pragmas:
            self.parse_pragma(TokenCursor(pragma))

    def parse_declaration(self, cursor: TokenCursor, main_filename: str) -> None:
        first_token = cursor.peek_token()
        if cursor.accept_token(";", "__extension__"):
            return
        if cursor.accept_token("provider"):
            self.parse_provider(cursor)
        elif cursor.accept_token("typedef"):
            self.declaration_parser.add_typedefs(first_token, consume_declaration(cursor))
        elif (
            first_token.filename != main_filename  # an included header can contain any C declaration
            or first_token.text in IGNORED_DECLARATION_KEYWORDS
            or self.declaration_parser.is_type_start(first_token)
        ):
            consume_declaration(cursor)
        else:
            raise first_token.make_syntax_error("a provider, a typedef or another declaration")

    def parse_provider(self, cursor: TokenCursor) -> None:
        name = cursor.expect_identifier("a provider name")
        for message in limits.check_provider_name(name.text):
            raise name.make_error(f"provider {name.text}: {message}")
        provider = self.providers.setdefault(name.text, ProviderDeclaration(name))
        body_cursor = TokenCursor(cursor.expect_token("{"))
        while body_cursor.has_tokens():
            probe = self.parse_probe(body_cursor)
            previous_probe = provider.probes.setdefault(probe.name.text, probe)
            if previous_probe.argument_types != probe.argument_types:
                raise probe.name.make_error(
                    f"probe {probe.name.text} was declared with different argument types "
                    f"at line {previous_probe.name.line}"
                )
        if cursor.has_tokens():
            cursor.expect_token(";")

    def parse_probe(self, cursor: TokenCursor) -> ProbeDeclaration:
        cursor.expect_token("probe")
        name = cursor.expect_identifier("a probe name")
        probe = ProbeDeclaration(name, self.declaration_parser.parse_parameters(cursor.expect_token("(")))
        for message in limits.check_probe(dof.Probe(symbols.hyphenate_probe_name(name.text), probe.argument_types, [])):
            raise name.make_error(message)
        if cursor.accept_token(":"):
            self.check_translated_arguments(probe, cursor.expect_token("("))
        cursor.expect_token(";")
        return probe

    def check_translated_arguments(self, probe: ProbeDeclaration, group: Token) -> None:
        """Check that each translated argument in `group` maps to an argument of `probe`.

        A named argument maps by name, and an unnamed one by index. The result is discarded, because no symbol encodes
        translated arguments.
        """
        native_names = {parameter.name for parameter in probe.parameters}
        for index, parameter in enumerate(self.declaration_parser.parse_parameters(group, is_translated=True)):
            is_mapped = parameter.name in native_names if parameter.name else index < len(probe.parameters)
            if not is_mapped:
                label = parameter.name or f"args[{index}]"
                raise group.make_error(f"translated argument {label} matches no argument of probe {probe.name.text}")

    def parse_pragma(self, cursor: TokenCursor) -> None:
        """Parse the arguments of a `#pragma D` directive.

        Only `attributes NAME/DATA/CLASS provider PROVIDER COMPONENT` affects the header.
        """
        if not cursor.accept_token("attributes"):
            parse_keyword(cursor, IGNORED_PRAGMAS, "a pragma")
            return
        attribute = parse_attribute(cursor)
        if not cursor.accept_token("provider"):
            cursor.expect_identifier("'provider'")
            cursor.expect_end("the end of the line, or 'provider' before the name")
            return
        name = cursor.expect_identifier("a provider name")
        if name.text not in self.providers:
            raise name.make_error(f"provider {name.text} is not declared")
        component = PROVIDER_COMPONENTS[parse_keyword(cursor, PROVIDER_COMPONENTS, "a provider component")]
        cursor.expect_end("the end of the line")
        self.providers[name.text].attributes[component] = attribute


def parse_attribute(cursor: TokenCursor) -> dof.Attribute:
    """Parse a NAME/DATA/CLASS stability attribute. An omitted field has its maximum value."""
    attribute = [len(value_names) - 1 for value_names in ATTRIBUTE_FIELDS]
    for index, value_names in enumerate(ATTRIBUTE_FIELDS):
        if index > 0 and not cursor.accept_token("/"):
            break
        description = "a dependency class" if value_names is DEPENDENCY_CLASSES else "a stability level"
        attribute[index] = parse_keyword(cursor, value_names, description)
    return tuple(attribute)


def parse_keyword(cursor: TokenCursor, keywords: tuple[str, ...], description: str) -> int:
    """Consume a token and return its index in `keywords`. The comparison is case-insensitive."""
    token = cursor.consume_token()
    lowercase_keywords = [keyword.lower() for keyword in keywords]
    if token.text.lower() not in lowercase_keywords:
        raise token.make_syntax_error(f"{description} ({', '.join(keywords)})")
    return lowercase_keywords.index(token.text.lower())


def consume_declaration(cursor: TokenCursor) -> list[Token]:
    """Consume and return the tokens up to the next semicolon or the end of a function body."""
    tokens: list[Token] = []
    while not cursor.accept_token(";"):
        is_provider_start = cursor.peek_token().text == "provider" and cursor.peek_token(2).text == "{"
        if is_provider_start or not cursor.has_tokens():
            raise cursor.peek_token().make_syntax_error("';'")
        tokens.append(cursor.consume_token())
        if is_function_definition(tokens[-3:]):
            break
    return tokens


def is_function_definition(last_tokens: list[Token]) -> bool:
    """Return whether the three `last_tokens` are `name (...) {...}`, as opposed to `__attribute__ (...) {...}`."""
    return [token.text for token in last_tokens[1:]] == ["(", "{"] and last_tokens[0].text not in GNU_EXTENSION_KEYWORDS
