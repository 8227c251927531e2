"""Generates assembly code that loads every caller-saved register, executes a sled, and stores the registers."""

SLOT_SIZE = 256  # the buffer space for one register, in bytes; this is the maximum SVE vector length

UNPATCHED_SLEDS = {
    "x86_64": ".byte 0xeb, 9; .nops 9",
    "aarch64": "b . + 32; .rept 7; nop; .endr",
    "arm": "b . + 28; .rept 6; .word 0xe320f000; .endr",
    "hexagon": ".word 0x5800c00a; .rept 4; .word 0x7f00c000; .endr",
}
# Each prologue copies the source and destination pointers to callee-saved registers.
PROLOGUES_AND_EPILOGUES = {
    "x86_64": ("push %rbx; push %r12; push %r13; mov %rdi, %rbx; mov %rsi, %r12", "pop %r13; pop %r12; pop %rbx; ret"),
    "aarch64": (
        "stp x19, x20, [sp, -96]!; stp x21, x30, [sp, 16]; stp d8, d9, [sp, 32]; stp d10, d11, [sp, 48];"
        "stp d12, d13, [sp, 64]; stp d14, d15, [sp, 80]; mov x19, x0; mov x20, x1",
        "ldp d8, d9, [sp, 32]; ldp d10, d11, [sp, 48]; ldp d12, d13, [sp, 64]; ldp d14, d15, [sp, 80];"
        "ldp x21, x30, [sp, 16]; ldp x19, x20, [sp], 96; ret",
    ),
    "arm": ("push {r4-r6, lr}; mov r4, r0; mov r5, r1", "pop {r4-r6, pc}"),
    "hexagon": (
        "allocframe(#16); memd(r29 + #0) = r17:16; memw(r29 + #8) = r18; r16 = r0; r17 = r1",
        "r17:16 = memd(r29 + #0); r18 = memw(r29 + #8); dealloc_return",
    ),
}
# The instructions that advance the source and destination pointers by one slot.
POINTER_INCREMENTS = {
    "x86_64": (f"lea {SLOT_SIZE}(%rbx), %rbx", f"lea {SLOT_SIZE}(%r12), %r12"),
    "aarch64": (f"add x19, x19, {SLOT_SIZE}", f"add x20, x20, {SLOT_SIZE}"),
    "arm": (f"add r4, r4, #{SLOT_SIZE}", f"add r5, r5, #{SLOT_SIZE}"),
    "hexagon": (f"r16 = add(r16, #{SLOT_SIZE})", f"r17 = add(r17, #{SLOT_SIZE})"),
}


def expand_moves(register_names, load_template, store_template):
    """Map each of `register_names` to its (load, store) instructions, by substituting it for "@" in the templates."""
    return {name: (load_template.replace("@", name), store_template.replace("@", name)) for name in register_names}


def list_registers(prefix, *number_ranges):
    return [f"{prefix}{number}" for number_range in number_ranges for number in number_range]


def get_x86_64_moves(vector_kind):
    has_avx512 = vector_kind == "zmm"
    general_registers = ["rax", "rcx", "rdx", "rsi", "rdi", "r8", "r9", "r10", "r11"]
    vector_registers = list_registers(vector_kind, range(32 if has_avx512 else 16))
    mask_registers = list_registers("k", range(8)) if has_avx512 else []
    mnemonic = "movups" if vector_kind == "xmm" else "vmovups"
    return {
        **expand_moves(general_registers, "mov (%rbx), %@", "mov %@, (%r12)"),
        **expand_moves(vector_registers, f"{mnemonic} (%rbx), %@", f"{mnemonic} %@, (%r12)"),
        **expand_moves(mask_registers, "kmovw (%rbx), %@", "kmovw %@, (%r12)"),
    }


def get_aarch64_moves(vector_kind):
    register_names = list_registers("x", range(19), [30]) + list_registers(vector_kind, range(32))
    if vector_kind == "z":
        register_names += list_registers("p", range(16))
    return {
        **expand_moves(register_names, "ldr @, [x19]", "str @, [x20]"),
        **expand_moves(["nzcv", "fpsr"], "ldr x21, [x19]; msr @, x21", "mrs x21, @; str x21, [x20]"),
    }


def get_arm_moves(vector_kind):
    return {
        **expand_moves(["r0", "r1", "r2", "r3", "r12", "lr"], "ldr @, [r4]", "str @, [r5]"),
        **expand_moves(list_registers("d", range(8), range(16, 32)), "vldr @, [r4]", "vstr @, [r5]"),
        "apsr": ("ldr r6, [r4]; msr apsr_nzcvqg, r6", "mrs r6, apsr; str r6, [r5]"),
        "fpscr": ("ldr r6, [r4]; and r6, r6, #0xf0000000; vmsr fpscr, r6", "vmrs r6, fpscr; str r6, [r5]"),
    }


def get_hexagon_moves(vector_kind):
    control_registers = ["p3:0", "sa0", "lc0", "sa1", "lc1", "m0", "m1", "cs0", "cs1"]
    hvx_moves = {
        # A vector predicate is transferred through v0, so it is loaded before the vectors and stored after them.
        **expand_moves(
            list_registers("q", range(4)),
            "v0 = vmem(r16 + #0); r18 = ##0x10101010; @ = vand(v0, r18)",
            "r18 = #-1; v0 = vand(@, r18); vmem(r17 + #0) = v0",
        ),
        **expand_moves(list_registers("v", range(32)), "@ = vmem(r16 + #0)", "vmem(r17 + #0) = @"),
    }
    return {
        **(hvx_moves if vector_kind == "hvx" else {}),
        **expand_moves(list_registers("r", range(16), [28, 31]), "@ = memw(r16 + #0)", "memw(r17 + #0) = @"),
        **expand_moves(control_registers, "r18 = memw(r16 + #0); @ = r18", "r18 = @; memw(r17 + #0) = r18"),
        "usr": ("r18 = memw(r16 + #0); r18 = and(r18, #63); usr = r18", "r18 = usr; memw(r17 + #0) = r18"),
    }


def get_register_moves(architecture, vector_kind):
    """Map the name of each caller-saved register to its (load, store) instructions, in load order."""
    getters = {
        "x86_64": get_x86_64_moves,
        "aarch64": get_aarch64_moves,
        "arm": get_arm_moves,
        "hexagon": get_hexagon_moves,
    }
    return getters[architecture](vector_kind)


def format_function(name, *statements):
    return f".text\n.p2align 4\n.globl {name}\n.type {name}, %function\n{name}:\n" + format_statements(*statements)


def format_statements(*statements):
    """Split `statements` into lines at each ";". A "|" becomes ";", the separator within a Hexagon packet."""
    return "".join(f"{line.strip().replace('|', ';')}\n" for text in statements for line in text.split(";"))


def format_sled(architecture, function_label, kind, instructions=None):
    """Return the statements for a sled and its xray_instr_map entry. `instructions` overrides the sled's contents."""
    directive, padding_size = (".quad", 13) if architecture.endswith("64") else (".long", 5)
    return (
        f'.p2align 1; 1: ; {instructions or UNPATCHED_SLEDS[architecture]}; .pushsection xray_instr_map, "a";'
        f"{directive} 1b - .; {directive} {function_label} - .; .byte {kind}, 1, 2; .zero {padding_size}; .popsection"
    )


def format_assembly_file(*functions):
    return "".join(functions) + '.section .note.GNU-stack, "", %progbits\n'


def generate_register_functions(architecture, vector_kind, sled_kind):
    """Return an assembly file that defines `load_registers(source)` and `run_sled(source, copy)`.

    Both functions load the registers from `source`. `run_sled` then executes a sled of kind `sled_kind`, and stores the
    registers to `copy` in reverse order.
    """
    moves = list(get_register_moves(architecture, vector_kind).values())
    prologue, epilogue = PROLOGUES_AND_EPILOGUES[architecture]
    increment_source, increment_destination = POINTER_INCREMENTS[architecture]
    loads = [f"{load}; {increment_source}" for load, _ in moves]
    stores = [f"{store}; {increment_destination}" for _, store in reversed(moves)]
    sled = format_sled(architecture, "run_sled", sled_kind)
    return format_assembly_file(
        format_function("load_registers", prologue, *loads, epilogue),
        format_function("run_sled", prologue, *loads, sled, *stores, epilogue),
    )
