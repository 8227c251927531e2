"""Tokenizes D source code. Each token has a source location, and each bracketed group becomes a single token."""

import codecs
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from probelink.errors import ProbelinkError

TOKEN_PATTERN = re.compile(
    r"""
      (?P<newline> \n )
    | (?P<whitespace> (?u:[^\S\n])+ | \\\n | /\*.*?\*/ | //[^\n]* )
    | (?P<unterminated_comment> /\* )
    | (?P<identifier> [A-Za-z_]\w* )
    | (?P<other> \d\w* | "(?:\\.|[^"\\\n])*" | '(?:\\.|[^'\\\n])*' | \.\.\. | . )
    """,
    re.VERBOSE | re.DOTALL | re.ASCII,
)
CLOSING_BRACKETS = {"(": ")", "[": "]", "{": "}"}
END_OF_LINE = "\n"
END_OF_FILE = ""
TERMINATOR_DESCRIPTIONS = {END_OF_LINE: "the end of the line", END_OF_FILE: "the end of the file"}
MAX_NESTING_DEPTH = 100
MAX_LINE_NUMBER_DIGITS = 10


@dataclass(slots=True)
class Token:
    """An identifier, a literal or a punctuator.

    A group, such as an opening bracket, also has the tokens that it encloses (`children`) and its `terminator`.
    """

    text: str
    filename: str
    line: int
    column: int
    is_identifier: bool = False
    children: list[Token] = field(default_factory=list)
    terminator: Token | None = None

    def make_error(self, message: str) -> ProbelinkError:
        return ProbelinkError(f"{self.filename}:{self.line}:{self.column}: {message}")

    def make_syntax_error(self, expected: str) -> ProbelinkError:
        actual = TERMINATOR_DESCRIPTIONS.get(self.text, repr(self.text))
        return self.make_error(f"expected {expected}, found {actual}")


class TokenCursor:
    """Reads the children of `group` in order. After the last child, every read returns the group's terminator."""

    def __init__(self, group: Token) -> None:
        self.tokens = group.children
        self.terminator = group.terminator or group
        self.position = 0

    def has_tokens(self) -> bool:
        return self.position < len(self.tokens)

    def peek_token(self, lookahead: int = 0) -> Token:
        index = self.position + lookahead
        return self.tokens[index] if index < len(self.tokens) else self.terminator

    def consume_token(self) -> Token:
        token = self.peek_token()
        self.position += 1
        return token

    def accept_token(self, *alternatives: str) -> Token | None:
        """Consume and return the next token if its text is one of `alternatives`; otherwise return None."""
        return self.consume_token() if self.peek_token().text in alternatives else None

    def expect_token(self, text: str) -> Token:
        if self.peek_token().text != text:
            raise self.peek_token().make_syntax_error(repr(text))
        return self.consume_token()

    def expect_identifier(self, description: str) -> Token:
        if not self.peek_token().is_identifier:
            raise self.peek_token().make_syntax_error(description)
        return self.consume_token()

    def expect_end(self, description: str) -> None:
        """Raise a syntax error that reports `description` as expected if any token is left in the group."""
        if self.has_tokens():
            raise self.peek_token().make_syntax_error(description)


def tokenize_source(text: str, filename: str) -> tuple[Token, list[Token]]:
    """Return one group that contains all of `text`, and one group for the arguments of each `#pragma D` directive."""
    lexer = Lexer(filename)
    root = Token(END_OF_FILE, filename, 1, 1)
    group_brackets(lexer.filter_directives(lexer.scan_tokens(text)), root)
    return root, lexer.pragmas


class Lexer:
    """Tracks the source location, which line markers can change, and collects the `#pragma D` directives."""

    def __init__(self, filename: str) -> None:
        self.filename = filename
        self.line = 1
        self.pragmas: list[Token] = []

    def scan_tokens(self, text: str) -> Iterator[Token]:
        """Yield the tokens of `text`, with END_OF_LINE after each line and END_OF_FILE after the last one."""
        line_offset = 0
        for match in TOKEN_PATTERN.finditer(text):
            column = match.start() - line_offset + 1
            token = Token(match[0], self.filename, self.line, column, match.lastgroup == "identifier")
            if match.lastgroup == "unterminated_comment":
                raise token.make_error("unterminated comment")
            if "\n" in token.text:
                self.line += token.text.count("\n")
                line_offset = match.start() + token.text.rindex("\n") + 1
            if match.lastgroup != "whitespace":
                yield token
        for terminator in (END_OF_LINE, END_OF_FILE):
            yield Token(terminator, self.filename, self.line, len(text) - line_offset + 1)

    def filter_directives(self, tokens: Iterator[Token]) -> Iterator[Token]:
        """Apply the preprocessor directives in `tokens`, and yield all other tokens except END_OF_LINE."""
        line_tokens: list[Token] = []
        for token in tokens:
            if token.text != END_OF_LINE:
                line_tokens.append(token)
                continue
            if line_tokens and line_tokens[0].text == "#":
                directive = line_tokens[0]
                directive.children, directive.terminator = line_tokens[1:], token
                self.apply_directive(directive)
            else:
                yield from line_tokens
            line_tokens = []
        yield from line_tokens

    def apply_directive(self, directive: Token) -> None:
        cursor = TokenCursor(directive)
        if cursor.accept_token("line") or cursor.peek_token().text.isdecimal():
            self.apply_line_marker(cursor)
        elif cursor.accept_token("pragma"):
            if cursor.accept_token("D"):
                del directive.children[: cursor.position]
                self.pragmas.append(directive)
        elif cursor.accept_token("error"):
            raise directive.make_error("#" + " ".join(token.text for token in directive.children))
        elif cursor.has_tokens() and not cursor.accept_token("ident", "!"):
            raise directive.make_error(f"#{cursor.peek_token().text} requires the C preprocessor: pass -C")

    def apply_line_marker(self, cursor: TokenCursor) -> None:
        """Set the source location from the line number and the optional file name at `cursor`."""
        line_number = cursor.consume_token()
        if not line_number.text.isdecimal() or len(line_number.text) > MAX_LINE_NUMBER_DIGITS:
            raise line_number.make_syntax_error("a line number")
        self.line = int(line_number.text)
        if (literal := cursor.peek_token()).text.startswith('"'):
            try:
                self.filename = os.fsdecode(codecs.escape_decode(os.fsencode(literal.text[1:-1]))[0])
            except ValueError:
                raise literal.make_syntax_error("a file name") from None


def group_brackets(tokens: Iterator[Token], root: Token) -> None:
    """Append each of `tokens` to the children of its innermost open bracket, or to `root` if there is none."""
    open_groups = [root]
    for token in tokens:
        group = open_groups[-1]
        if token.text == CLOSING_BRACKETS.get(group.text, END_OF_FILE):
            open_groups.pop().terminator = token
        elif token.text in (END_OF_FILE, *CLOSING_BRACKETS.values()):
            if group is root:
                raise token.make_error(f"{token.text!r} has no matching opening bracket")
            raise group.make_error(f"{group.text!r} has no matching closing bracket")
        else:
            group.children.append(token)
            if token.text in CLOSING_BRACKETS:
                open_groups.append(token)
                if len(open_groups) > MAX_NESTING_DEPTH:
                    raise token.make_error(f"bracket nesting depth reaches the limit of {MAX_NESTING_DEPTH}")


def format_token(token: Token) -> str:
    """Return `token` as C source text, including its children and terminator if it is a group."""
    if not token.terminator:
        return token.text
    return token.text + " ".join(map(format_token, token.children)) + token.terminator.text
