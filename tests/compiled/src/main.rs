//! Checks every kernel for the targets named, and prints their sizes and occupancy.

use std::process::ExitCode;
use std::thread::available_parallelism;

use moeity_compiled::{Assumed, Compiled, Result, Toolchain};
use moeity_gpu::{Images, Target, in_parallel};
use moeity_image::Limits;
use moeity_kernels::Kernel;

const USAGE: &str = "usage: moeity-compiled [--run-time] TARGET...

Compiles every kernel for each target, such as sm_90 or gfx942, and checks the code.
With --run-time the images come from NVRTC and hiprtc.";

fn main() -> ExitCode {
    let mut targets: Vec<_> = std::env::args().skip(1).collect();
    let run_time = targets.extract_if(.., |argument| argument == "--run-time").count() > 0;
    if targets.is_empty() || targets.iter().any(|target| target.starts_with('-')) {
        eprintln!("{USAGE}");
        return ExitCode::from(2);
    }
    let columns: Result<Vec<_>> = targets.iter().map(|name| compile_all(name, run_time)).collect();
    let errors = match columns {
        Ok(columns) => {
            print_table(&targets, &columns);
            columns.iter().flat_map(faults).collect()
        }
        Err(error) => vec![error.to_string()],
    };
    errors.iter().for_each(|error| eprintln!("error: {error}"));
    if errors.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// A target's kernels.
type Column = Vec<(Kernel, Compiled)>;

/// Each kernel in an image of its own, as users get them.
fn compile_all(target: &str, run_time: bool) -> Result<Column> {
    let target: Target = target.parse()?;
    let toolchain = Toolchain::find(target)?;
    let images = run_time.then(|| Images::new(target, u32::MAX, &[])).transpose()?;
    let compile = |&kernel: &Kernel| {
        let compiled = match &images {
            Some(images) => toolchain.compile_at_run_time(images, kernel),
            None => toolchain.compile(kernel.name(), &moeity_kernels::source(&[kernel])),
        };
        Ok((kernel, compiled?))
    };
    let threads = available_parallelism().map_or(1, usize::from);
    in_parallel(&Kernel::of(target), threads, compile).into_iter().collect()
}

fn faults(column: &Column) -> impl Iterator<Item = String> {
    column.iter().flat_map(|&(kernel, ref compiled)| {
        let (name, target) = (kernel.name(), &compiled.target);
        let faults = compiled.faults(assumed(kernel, compiled)).into_iter();
        faults.map(move |(check, fault)| format!("{check:?}: {name} for {target} {fault}"))
    })
}

fn assumed(kernel: Kernel, compiled: &Compiled) -> Assumed {
    Assumed::of(kernel, compiled.target.parse().expect("it was compiled for"))
}

fn print_table(targets: &[String], columns: &[Column]) {
    let mut header = ["Kernel", "Threads", "Shared KiB"].map(String::from).to_vec();
    let titles =
        |target| [format!("{target} instructions"), "Registers".into(), "Occupancy".into()];
    header.extend(targets.iter().flat_map(titles));
    let mut rows = vec![header];
    for &kernel in Kernel::ALL {
        let mut row = vec![
            kernel.name().trim_start_matches("moeity_").to_owned(),
            kernel.max_threads().to_string(),
            kernel.max_shared_bytes().div_ceil(1024).to_string(),
        ];
        for column in columns {
            let Some((_, compiled)) = column.iter().find(|cell| cell.0 == kernel) else {
                row.extend(["absent", "", ""].map(String::from));
                continue;
            };
            row.push(compiled.instruction_count().to_string());
            row.extend([compiled.entry.registers.to_string(), occupancy(kernel, compiled)]);
        }
        rows.push(row);
    }
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows[0].len()).map(width).collect();
    rows.insert(1, widths.iter().map(|&width| "-".repeat(width)).collect());
    for row in rows {
        let cells = row.iter().zip(&widths).map(|(cell, width)| format!("| {cell:width$} "));
        println!("{}|", cells.collect::<String>());
    }
}

/// The resident waves of the largest block, as a share of what a processor can hold: with the most
/// shared memory, and with none.
fn occupancy(kernel: Kernel, compiled: &Compiled) -> String {
    let Some(limits) = Limits::of(&compiled.target) else { return "unknown".into() };
    let [least, most] = [assumed(kernel, compiled).max_shared_bytes, 0].map(|shared_bytes| {
        100 * limits.resident_waves(&compiled.entry, kernel.max_threads(), shared_bytes)
            / limits.waves
    });
    if least == most { format!("{most}%") } else { format!("{least} to {most}%") }
}
