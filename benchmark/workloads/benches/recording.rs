//! What recording adds to the instructions of routing and counting 128 tokens, by Valgrind.

use std::error::Error;
use std::process::Command;

use moeity::backend::Cpu;
use moeity::{Layout, Moe, Recorder, RecorderSpec, RouteInput, Sort, Spec, View, ViewMut};
use moeity_workloads::models::{deepseek_v3, like_qwen3, qwen3};

const TOKENS: usize = 128;
const CALLS: usize = 200;

fn models() -> [(&'static str, Spec); 3] {
    [("DeepSeek-V3", deepseek_v3()), ("Qwen3", qwen3()), ("Mixtral", like_qwen3(8, 2))]
}

fn route_and_count(spec: &Spec, records: bool, calls: usize) -> moeity::Result<()> {
    let stream = Cpu::new().threads(1).backend()?.stream()?;
    let moe = Moe::plan(stream.backend(), spec)?;
    let mut recorder = Recorder::new(&stream, &RecorderSpec::new(spec, 1).passes(50))?;
    recorder.start()?;
    let mut random = fastrand::Rng::with_seed(1);
    let logits: Vec<_> = (0..TOKENS * spec.experts).map(|_| 4.0 * random.f32() - 2.0).collect();
    let (mut ids, mut weights) =
        (vec![0_i32; TOKENS * spec.top_k], vec![0_f32; TOKENS * spec.top_k]);
    let mut counts = vec![0_i32; spec.experts];
    for _ in 0..calls {
        let sort = Sort::new(Layout::sorted()).counts(ViewMut::vector(&mut counts));
        moe.route_and_sort(
            &stream,
            &RouteInput::new(View::new(&logits, TOKENS, spec.experts)?),
            ViewMut::new(&mut ids, TOKENS, spec.top_k)?,
            ViewMut::new(&mut weights, TOKENS, spec.top_k)?,
            if records { sort.record(recorder.layer(0)) } else { sort },
        )?;
    }
    Ok(())
}

fn instructions(model: usize, records: bool, calls: usize) -> Result<f64, Box<dyn Error>> {
    let run = Command::new("valgrind")
        .args(["--tool=callgrind", "--callgrind-out-file=/dev/null"])
        .arg(std::env::current_exe()?)
        .args([model, records.into(), calls].map(|number| number.to_string()))
        .output()
        .map_err(|error| format!("cannot start valgrind: {error}"))?;
    let log = String::from_utf8_lossy(&run.stderr);
    let count = log.split("Collected :").nth(1).and_then(|rest| rest.split_whitespace().next());
    Ok(count.filter(|_| run.status.success()).ok_or_else(|| log.to_string())?.parse()?)
}

fn main() -> Result<(), Box<dyn Error>> {
    let numbers: Vec<usize> = std::env::args().filter_map(|word| word.parse().ok()).collect();
    if let [model, records, calls] = numbers[..] {
        return Ok(route_and_count(&models()[model].1, records == 1, calls)?);
    }
    println!("model        instructions  recording adds");
    for (model, (name, _)) in models().into_iter().enumerate() {
        let set_up = instructions(model, false, 0)?;
        let [plain, recorded] =
            [instructions(model, false, CALLS)?, instructions(model, true, CALLS)?];
        let (each, added) = ((plain - set_up) / CALLS as f64, (recorded - plain) / CALLS as f64);
        println!("{name:<12} {each:>12.0}  {added:.0} ({:.2}%)", 100.0 * added / each);
    }
    Ok(())
}
