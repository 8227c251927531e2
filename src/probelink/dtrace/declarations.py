"""Parses the C declarations in a provider file: typedefs and the parameter lists of probes.

A probe symbol encodes each type under its name in DTrace's type library: `long int` becomes `long`, qualifiers are
removed, and typedef names are not resolved.
"""

from dataclasses import dataclass

from probelink.dtrace.symbols import QUALIFIERS, TAG_KEYWORDS
from probelink.dtrace.tokens import Token, TokenCursor, format_token

# The type specifiers, in the order in which they appear in a canonical type name.
TYPE_SPECIFIERS = ("signed", "unsigned", "short", "long", "void", "char", "int", "float", "double", "_Bool")
INTEGER_TYPES = ("char", "short", "int", "long", "long long")
BASE_TYPES = {"void", "_Bool", "float", "double", "long double", "signed", "unsigned"} | {
    sign + integer_type for sign in ("", "signed ", "unsigned ") for integer_type in INTEGER_TYPES
}
GNU_EXTENSION_KEYWORDS = ("__attribute__", "__asm__", "__asm")  # each is followed by a parenthesized group

# The macOS headers do not define these built-in D typedefs, so a C prototype uses the underlying type.
SOLARIS_TYPEDEFS = {
    "uchar_t": "unsigned char",
    "ushort_t": "unsigned short",
    "uint_t": "unsigned int",
    "ulong_t": "unsigned long",
    "u_longlong_t": "unsigned long long",
}
# The typedefs that are built into D. The typedefs symbol omits them.
D_TYPEDEFS = {
    *SOLARIS_TYPEDEFS,
    *(f"{sign}int{width}_t" for sign in ("", "u") for width in (8, 16, 32, 64, "ptr")),
    *("size_t", "ssize_t", "ptrdiff_t", "id_t", "pid_t"),
}
# On macOS, dtrace also resolves the types of the running kernel. User programs have these typedefs in common with it.
KERNEL_TYPEDEFS = {
    *("bool", "boolean_t", "caddr_t", "dev_t", "gid_t", "ino_t", "intmax_t", "kern_return_t", "mach_port_t", "mode_t"),
    *("off_t", "socklen_t", "time_t", "u_char", "u_int", "u_long", "u_short", "uid_t", "uintmax_t", "useconds_t"),
    *(f"u_int{width}_t" for width in (8, 16, 32, 64)),
}
# DTrace predefines a pointer to each of these types, and also uses it for a pointer to any typedef of that type.
PREDEFINED_POINTEES = ("void", "char", "int")
FUNCTION_POINTER_TYPE = "int (*)()"  # DTrace represents every function pointer with this type


@dataclass(frozen=True)
class Parameter:
    name: str  # empty for an unnamed parameter
    symbol_type: str  # the type that the probe symbol encodes
    prototype_type: str  # the type in the header's C prototype
    typedef_name: str = ""  # the typedef that the typedefs symbol must list, if any
    tagged_type: str = ""  # the `struct x` or `union x` that the header must forward-declare, if any


class DeclarationParser:
    """Records typedefs, and parses the parameter lists that use them."""

    def __init__(self) -> None:
        # Maps each typedef name to its underlying type if that is in PREDEFINED_POINTEES, and otherwise to "".
        self.typedefs = dict.fromkeys(D_TYPEDEFS | KERNEL_TYPEDEFS, "") | {"int32_t": "int", "pid_t": "int"}

    def is_type_start(self, token: Token) -> bool:
        return token.text in (*TYPE_SPECIFIERS, *QUALIFIERS, *TAG_KEYWORDS) or token.text in self.typedefs

    def add_typedefs(self, keyword: Token, declaration: list[Token]) -> None:
        """Record the names that `declaration`, the tokens after the `typedef` token `keyword`, defines.

        The declaration may come from a system header, so the rest of its syntax is not validated.
        """
        declarators = split_declarators(strip_gnu_extensions(declaration))
        unqualified_tokens = [token.text for token in declarators[0] if token.text not in QUALIFIERS]
        if len(unqualified_tokens) < 2:
            raise keyword.make_error("a typedef requires a type and a name")
        base_type, *first_declarator = unqualified_tokens
        underlying_type = base_type if base_type in PREDEFINED_POINTEES else self.typedefs.get(base_type, "")
        for declarator in declarators:
            if not (name := find_declared_name(declarator)) or name in TYPE_SPECIFIERS:
                raise keyword.make_error("a typedef requires a type and a name")
            self.typedefs[name] = underlying_type if first_declarator == [name] else ""

    def parse_parameters(self, group: Token, *, is_translated: bool = False) -> list[Parameter]:
        """Parse the parameter list in `group`.

        If `is_translated` is true, undeclared type names are accepted, because a D library may define them.
        """
        cursor = TokenCursor(group)
        if not cursor.has_tokens() or [token.text for token in group.children] == ["void"]:
            return []
        parameters = [self.parse_parameter(cursor, is_translated)]
        while cursor.accept_token(","):
            parameters.append(self.parse_parameter(cursor, is_translated))
        cursor.expect_end("',' or ')'")
        return parameters

    def parse_parameter(self, cursor: TokenCursor, is_translated: bool) -> Parameter:
        first_token = cursor.peek_token()
        base_type, qualifiers = self.parse_specifiers(cursor, is_translated)
        pointer_tokens = parse_pointer(cursor)
        if base_type == "string" and base_type not in self.typedefs:  # C passes D's string type as a char pointer
            base_type, pointer_tokens = "char", ["*", *pointer_tokens]
        pointer_depth = pointer_tokens.count("*")
        is_function_pointer = cursor.peek_token().text == "("
        if pointer_depth == 1 and not is_function_pointer:  # Apple's prototypes declare these as pointers to const
            qualifiers.add("const")
        prototype_type = " ".join([*sorted(qualifiers), SOLARIS_TYPEDEFS.get(base_type, base_type), *pointer_tokens])
        tagged_type = base_type if base_type.startswith(("struct ", "union ")) else ""
        if is_function_pointer:
            return parse_function_pointer(cursor, prototype_type, tagged_type)
        name, array_bounds = parse_optional_name(cursor), parse_array_bounds(cursor)
        if pointer_depth:
            base_type = self.typedefs.get(base_type) or base_type
        elif base_type == "void":
            raise first_token.make_error("a parameter cannot have type void")
        symbol_type = f"{base_type} {'*' * pointer_depth}{array_bounds}".strip()
        typedef_name = base_type if base_type in self.typedefs and base_type not in D_TYPEDEFS else ""
        return Parameter(name, symbol_type, f"{prototype_type} {array_bounds}".strip(), typedef_name, tagged_type)

    def parse_specifiers(self, cursor: TokenCursor, is_translated: bool) -> tuple[str, set[str]]:
        """Parse the declaration specifiers of a parameter, and return the base type and its qualifiers."""
        first_token = cursor.peek_token()
        named_type = ""  # a tagged type or a typedef name
        specifiers: list[str] = []
        qualifiers: set[str] = set()
        while (token := cursor.peek_token()).is_identifier:
            if token.text in QUALIFIERS:
                qualifiers.add(cursor.consume_token().text)
            elif token.text in TYPE_SPECIFIERS and not named_type:
                specifiers.append(cursor.consume_token().text)
            elif named_type or specifiers:
                break
            elif cursor.accept_token(*TAG_KEYWORDS):
                named_type = f"{token.text} {cursor.expect_identifier('a tag').text}"
            elif is_translated or token.text in self.typedefs or token.text == "string":
                named_type = cursor.consume_token().text
            else:
                raise token.make_error(f"unknown type {token.text}: declare it with a typedef before the provider")
        if not named_type and not specifiers:
            raise token.make_syntax_error("a type")
        return named_type or canonicalize_base_type(specifiers, first_token), qualifiers


def canonicalize_base_type(specifiers: list[str], first_token: Token) -> str:
    """Return DTrace's name for the type that `specifiers` denote. An error has the location of `first_token`."""
    type_name = " ".join(sorted(specifiers, key=TYPE_SPECIFIERS.index))
    if type_name.endswith(("short int", "long int")):
        type_name = type_name.removesuffix(" int")
    if type_name not in BASE_TYPES:
        raise first_token.make_error(f"{' '.join(specifiers)} is not a valid type")
    return type_name


def parse_pointer(cursor: TokenCursor) -> list[str]:
    """Consume and return the asterisks and qualifiers that begin a declarator."""
    pointer_tokens = []
    while token := cursor.accept_token("*", *QUALIFIERS):
        pointer_tokens.append(token.text)
    return pointer_tokens


def parse_optional_name(cursor: TokenCursor) -> str:
    return cursor.consume_token().text if cursor.peek_token().is_identifier else ""


def parse_array_bounds(cursor: TokenCursor) -> str:
    array_bounds = ""
    while group := cursor.accept_token("["):
        array_bounds += format_token(group)
    return array_bounds


def parse_function_pointer(cursor: TokenCursor, return_type: str, tagged_type: str) -> Parameter:
    """Parse the `(*name)(parameters)` declarator of a pointer to a function that returns `return_type`."""
    declarator_cursor = TokenCursor(cursor.consume_token())
    declarator_cursor.expect_token("*")
    parse_pointer(declarator_cursor)
    name = parse_optional_name(declarator_cursor)
    declarator_cursor.expect_end("')'")
    prototype_type = f"{return_type} (*){format_token(cursor.expect_token('('))}"
    return Parameter(name, FUNCTION_POINTER_TYPE, prototype_type, tagged_type=tagged_type)


def strip_gnu_extensions(tokens: list[Token]) -> list[Token]:
    """Return `tokens` without each keyword of GNU_EXTENSION_KEYWORDS and the group that follows it."""
    keyword_indexes = {index for index, token in enumerate(tokens) if token.text in GNU_EXTENSION_KEYWORDS}
    return [token for index, token in enumerate(tokens) if keyword_indexes.isdisjoint((index, index - 1))]


def split_declarators(declaration: list[Token]) -> list[list[Token]]:
    """Split `declaration` at its commas. The first element includes the declaration specifiers."""
    declarators: list[list[Token]] = [[]]
    for token in declaration:
        if token.text == ",":
            declarators.append([])
        else:
            declarators[-1].append(token)
    return declarators


def find_declared_name(declarator: list[Token]) -> str:
    """Return the last identifier of `declarator` that is outside any parameter list, array bound or structure body."""
    for token in declarator:
        if token.text == "(" and TokenCursor(token).peek_token().text in ("*", "^"):
            return find_declared_name(token.children)
    return next((token.text for token in reversed(declarator) if token.is_identifier), "")
