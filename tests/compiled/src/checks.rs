//! What the compiled code of a kernel must show.

use moeity_image::{Entry, Limits};
use moeity_kernels::{Kernel, Role, Target};

use crate::loops::loops;

/// One kernel, compiled for one target.
#[derive(Clone, Debug)]
pub struct Compiled {
    /// Such as `sm_90` or `gfx942`.
    pub target: String,
    /// The image's own description.
    pub entry: Entry,
    /// The machine code, an instruction a line.
    pub instructions: String,
    /// PTX or LLVM IR.
    pub intermediate: String,
}

/// What the host assumes of a kernel.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "these are the methods of `Kernel`")]
pub struct Assumed {
    pub role: Role,
    pub max_threads: u32,
    pub max_shared_bytes: u32,
    pub argument_bytes: usize,
}

impl Assumed {
    /// For a launch on `target`.
    pub fn of(kernel: Kernel, target: Target) -> Self {
        Self {
            role: kernel.role(),
            max_threads: kernel.max_threads(),
            max_shared_bytes: kernel.shared_bytes_on(target),
            argument_bytes: kernel.argument_bytes(),
        }
    }
}

/// A property of compiled code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Check {
    /// No register is spilled, and nothing is in local memory.
    Spills,
    /// All shared memory is dynamic, and within what a block can have.
    SharedMemory,
    /// The launch bound and the lanes are the host's, and the largest block fits.
    Launch,
    /// There is one argument, of the Rust struct's size.
    Argument,
    /// A row mover has 16-byte loads and stores.
    WideAccess,
    /// A tiled product has a loop with matrix instructions and 16-byte loads, which writes no output.
    MatrixLoop,
    /// Flags are released and acquired, and rows for peers are fenced, at system scope.
    SystemScope,
    /// On AMD, each access knows its memory, and none is of the dispatch packet.
    AddressSpaces,
    /// Nothing is approximated, contracted or flushed to zero.
    ExactArithmetic,
}

type Outcome = Result<(), String>;

fn require(holds: bool, fault: impl FnOnce() -> String) -> Outcome {
    if holds { Ok(()) } else { Err(fault()) }
}

/// Fails with the first line of `text` that is bad.
fn forbid(text: &str, mut is_bad: impl FnMut(&str) -> bool) -> Outcome {
    let found = text.lines().map(str::trim).find(|line| is_bad(line));
    found.map_or(Ok(()), |line| Err(format!("has `{line:.120}`")))
}

fn has_any(line: &str, parts: &[&str]) -> bool {
    parts.iter().any(|part| line.contains(part))
}

fn has_line(text: &str, parts: &[&str]) -> bool {
    text.lines().any(|line| parts.iter().all(|part| line.contains(part)))
}

impl Compiled {
    /// Each check that fails, with what is wrong.
    pub fn faults(&self, assumed: Assumed) -> Vec<(Check, String)> {
        let of_roles =
            |roles: &[Role], outcome| if roles.contains(&assumed.role) { outcome } else { Ok(()) };
        let outcomes = [
            (Check::Spills, self.spills()),
            (Check::SharedMemory, self.shared_memory(assumed)),
            (Check::Launch, self.launch(assumed)),
            (Check::Argument, self.argument(assumed)),
            (
                Check::WideAccess,
                of_roles(
                    &[Role::MovingRows, Role::MovingToPeers, Role::MovingFromPeers],
                    self.wide_access(),
                ),
            ),
            (Check::MatrixLoop, of_roles(&[Role::Tiled], self.matrix_loop())),
            (
                Check::SystemScope,
                of_roles(
                    &[Role::Signalling, Role::MovingToPeers, Role::MovingFromPeers, Role::Timing],
                    self.system_scope(),
                ),
            ),
            (Check::SystemScope, of_roles(&[Role::MovingToPeers], self.fences_for_peers())),
            (Check::SystemScope, self.waits_for_write_back()),
            (Check::AddressSpaces, self.address_spaces()),
            (Check::ExactArithmetic, self.arithmetic()),
        ];
        outcomes.into_iter().filter_map(|(check, outcome)| Some((check, outcome.err()?))).collect()
    }

    /// The instructions of the machine code, over all its paths and without the padding.
    pub fn instruction_count(&self) -> usize {
        let is_instruction = |line: &&str| match self.is_nvidia() {
            true => line.starts_with("/*") && line.ends_with(';') && !line.ends_with("NOP;"),
            false => line.contains("// 0") && !has_any(line, &["s_nop", "s_code_end"]),
        };
        self.instructions.lines().map(str::trim).filter(is_instruction).count()
    }

    fn is_nvidia(&self) -> bool {
        self.target.starts_with("sm_")
    }

    fn spills(&self) -> Outcome {
        let Entry { spilled_registers, local_bytes, .. } = self.entry;
        require(spilled_registers == 0 && local_bytes == 0, || {
            format!(
                "has {local_bytes} bytes of local memory, {spilled_registers} spilled registers"
            )
        })
    }

    fn shared_memory(&self, assumed: Assumed) -> Outcome {
        let (fixed, dynamic) = (self.entry.shared_bytes, assumed.max_shared_bytes);
        require(fixed == 0, || format!("has {fixed} static bytes"))?;
        let limit = Limits::of(&self.target).map_or(48 << 10, |it| it.block_shared_bytes);
        require(dynamic <= limit, || format!("asks for {dynamic} bytes, above {limit}"))
    }

    fn launch(&self, assumed: Assumed) -> Outcome {
        let (Entry { max_threads, lanes, registers, .. }, threads) =
            (&self.entry, assumed.max_threads);
        require(*max_threads == threads, || format!("is bound to {max_threads}, not {threads}"))?;
        let Some(limits) = Limits::of(&self.target) else { return Ok(()) };
        require(*lanes == limits.lanes, || format!("has {lanes} lanes, not {}", limits.lanes))?;
        require(limits.resident_waves(&self.entry, threads, 0) > 0, || {
            format!("cannot run {threads} threads of {registers} registers")
        })
    }

    fn argument(&self, assumed: Assumed) -> Outcome {
        let (found, bytes) = (&self.entry.arguments, assumed.argument_bytes);
        require(*found == [bytes as u32], || format!("takes {found:?} bytes, not [{bytes}]"))
    }

    /// Shared memory and the argument have instructions of their own, which do not count.
    fn wide_access(&self) -> Outcome {
        let is_wide = |opcodes: &[&str], word: &str| {
            opcodes.iter().any(|opcode| word.starts_with(opcode))
                && has_any(word, &[".128", "_dwordx4", "_b128"])
        };
        let has = |opcodes| self.instructions.split_whitespace().any(|word| is_wide(opcodes, word));
        let (loads, stores) = (["LDG.", "LD.", "global_load"], ["STG.", "ST.", "global_store"]);
        require(has(&loads), || "has no 16-byte load".into())?;
        require(has(&stores), || "has no 16-byte store".into())
    }

    fn matrix_loop(&self) -> Outcome {
        let lines: Vec<_> = self.instructions.lines().map(str::trim).collect();
        let is_main = |body: &[&str]| {
            let has = |opcodes: &[&str], widths: &[&str]| {
                body.iter().any(|line| has_any(line, opcodes) && has_any(line, widths))
            };
            has(&["HMMA.16816", "v_mfma_f32_16x16", "v_wmma_f32_16x16"], &[""])
                && has(&["LDG", "global_load"], &[".128", "_dwordx4", "_b128"])
                && !has(&["STG.", " ST.", "global_store"], &[""])
        };
        require(loops(&lines).into_iter().any(is_main), || {
            "has no loop that feeds the matrix cores with 16-byte loads".into()
        })
    }

    fn system_scope(&self) -> Outcome {
        let (weak, release, acquire): (&[_], &[_], &[_]) = match self.is_nvidia() {
            true => (
                &[".gpu", "membar.gl", ".volatile", "ld.relaxed"],
                &["st.release.sys"],
                &["ld.acquire.sys"],
            ),
            false => (&[" volatile "], &["fence release"], &["load atomic", " acquire,"]),
        };
        forbid(&self.intermediate, |line| {
            // In LLVM's IR, no scope is the system's. Barriers have fences of a narrow one.
            let is_flag = has_any(line, &["load atomic", "store atomic"]);
            has_any(line, weak)
                || is_flag && has_any(line, &["syncscope", "unordered"])
                || line.contains("load atomic") && line.contains("monotonic")
                || line.starts_with("fence syncscope(\"agent")
                || line.starts_with("fence") && line.contains("one-as")
        })?;
        let uses = [release, acquire].map(|parts| has_line(&self.intermediate, parts));
        // A relaxed store may report to the host, but is no substitute for the release.
        let stores =
            self.intermediate.lines().any(|line| has_any(line, &["st.relaxed", "store atomic"]));
        require(uses[0] || !stores, || "stores a flag without a release".into())?;
        require(uses != [false; 2], || "neither releases nor acquires at system scope".into())?;
        for (is_used, parts) in uses.into_iter().zip(self.system_fences()) {
            require(!is_used || has_line(&self.instructions, parts), || {
                format!("lacks `{}`", parts.join(" "))
            })?;
        }
        Ok(())
    }

    fn fences_for_peers(&self) -> Outcome {
        let fence = if self.is_nvidia() { "fence.acq_rel.sys" } else { "fence release" };
        let is_written = self.intermediate.contains(fence);
        require(is_written && has_line(&self.instructions, self.system_fences()[0]), || {
            "has no fence at system scope".into()
        })
    }

    /// Whether AMD's write-back of the cache ends before anything is stored, or the kernel ends.
    fn waits_for_write_back(&self) -> Outcome {
        let mut is_pending = false;
        forbid(&self.instructions, |line| {
            if has_any(line, &["vmcnt(0)", "s_wait_storecnt 0x0", "s_wait_storecnt_dscnt 0x0"]) {
                is_pending = false;
            }
            is_pending |=
                has_any(line, &["buffer_wbl2", "global_wb"]) && !line.contains("SCOPE_SE");
            is_pending && has_any(line, &["global_store", "global_atomic", "s_barrier", "s_endpgm"])
        })
        .map_err(|fault| format!("{fault} with no wait for the write-back before it"))
    }

    fn address_spaces(&self) -> Outcome {
        forbid(&self.instructions, |line| line.starts_with("flat_"))?;
        require(!self.entry.reads_dispatch_packet, || "reads the dispatch packet".into())
    }

    /// The instructions that a release and an acquire at system scope become.
    fn system_fences(&self) -> [&'static [&'static str]; 2] {
        match self.target.as_str() {
            _ if self.is_nvidia() => [&["MEMBAR", ".SYS"], &["LD", ".STRONG.SYS"]],
            "gfx90a" => [&["buffer_wbl2"], &["buffer_invl2"]],
            "gfx942" | "gfx950" => [&["buffer_wbl2", "sc0 sc1"], &["buffer_inv", "sc0 sc1"]],
            rdna4 if rdna4.starts_with("gfx12") => {
                [&["global_wb", "SCOPE_SYS"], &["global_inv", "SCOPE_SYS"]]
            }
            // The others have the same code for the device's scope and the system's.
            _ => [&[], &[]],
        }
    }

    fn arithmetic(&self) -> Outcome {
        if self.is_nvidia() {
            // ptxas may fuse what carries no rounding mode.
            let inexact = [".approx", ".ftz", "div.full", "add.f32", "sub.f32", "mul.f32"];
            return forbid(&self.intermediate, |line| has_any(line, &inexact));
        }
        forbid(&self.instructions, |line| has_any(line, &["v_fma_mixlo", "v_fma_mixhi"]))?;
        forbid(&self.intermediate, |line| {
            let flags = ["fast", "nnan", "ninf", "nsz", "arcp", "contract", "afn", "reassoc"];
            let inexact = [
                "!fpmath",
                "@llvm.fmuladd",
                "@llvm.amdgcn.rcp",
                "@llvm.amdgcn.rsq",
                "@llvm.amdgcn.sqrt",
                "@llvm.amdgcn.exp",
                "@llvm.amdgcn.log",
                "preserve-sign",
            ];
            line.split_whitespace().any(|word| flags.contains(&word)) || has_any(line, &inexact)
        })
    }
}
