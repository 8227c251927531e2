"""The template of a class stub, which loads a class into the receiver's register and continues as a selector stub."""

from probelink.formats.macho.constants import CPU_TYPE_X86_64
from probelink.linker.arch.fragments import join_fragments
from probelink.linker.arch.relocations import ARM64_LOAD_OFFSET12, ARM64_PAGE21, X86_64_LOAD
from probelink.linker.arch.targets import ARM64_BRK, Target, Template, encode_instructions
from probelink.linker.model.tables import GOT_IF_BOUND

CLASS_OPERAND = 2  # it follows the operands of a selector stub
X86_64_LOAD_RDI = bytes.fromhex("488b3d 00000000")  # mov 0(%rip), %rdi
ARM64_ADRP_X0 = 0x9000_0000
ARM64_LDR_X0 = {8: 0xF940_0000, 4: 0xB940_0000}  # ldr x0, [x0] or ldr w0, [x0], keyed by pointer size


def create_class_stub(target: Target, selector_stub: Template) -> Template:
    """Return `selector_stub` preceded by a GOT load of the class, which is relaxed unless dyld binds the class."""
    if target.cputype == CPU_TYPE_X86_64:
        load_class = Template(X86_64_LOAD_RDI, 0, (3, X86_64_LOAD, GOT_IF_BOUND, CLASS_OPERAND, -4))
        return join_fragments(selector_stub.p2align, load_class, selector_stub)
    load_class = Template(
        encode_instructions(ARM64_ADRP_X0, ARM64_LDR_X0[target.word_size]),
        2,
        (0, ARM64_PAGE21, GOT_IF_BOUND, CLASS_OPERAND, 0),
        (4, ARM64_LOAD_OFFSET12, GOT_IF_BOUND, CLASS_OPERAND, 0),
    )
    template = join_fragments(selector_stub.p2align, load_class, selector_stub)
    template.code = template.code.removesuffix(encode_instructions(ARM64_BRK, ARM64_BRK))  # a fast stub keeps its size
    return template
