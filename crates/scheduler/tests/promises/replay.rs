//! A PyTorch profiler trace as a [`Program`].

use crate::driver::LAUNCH_CALL_NS;
use crate::generator::job;
use crate::program::{Call, Program};
use crate::scenarios::{hog, kept, mix};
use crate::world::Job;
use crate::{limit, share};
use gpufrac_scheduler::Ns;
use gpufrac_trace::{Op, Work};

fn read(path: &std::path::Path) -> Program {
    let trace = gpufrac_trace::Program::open(path).unwrap();
    let (streams, own_event) = (trace.streams as usize, trace.events as usize);
    let synchronise = |stream| {
        [
            Call::Record { stream, event: own_event },
            Call::Synchronise { event: own_event, is_hooked: true },
        ]
    };
    let mut calls = Vec::new();
    for step in &trace.steps {
        calls.push(Call::Compute(
            ((step.gap_ns + step.call_ns).cast_signed() - LAUNCH_CALL_NS).max(0),
        ));
        let ns: Ns = trace.work_of(step.op).map(|work| work.ns().cast_signed()).sum();
        let copy = |stream: u32| Call::Copy { stream: stream as usize, ns, predicted_ns: ns / 2 };
        let launch = |stream: u32, function: u32, blocks| Call::Launch {
            stream: stream as usize,
            function: function as usize,
            blocks,
            ns,
        };
        match step.op {
            Op::Submit { stream, work: Work::Kernel { kernel, grid: [x, y, z], .. } } => {
                calls.push(launch(stream, kernel, x.wrapping_mul(y).wrapping_mul(z)));
            }
            Op::Submit { stream, .. } => calls.push(copy(stream)),
            Op::BlockingCopy { stream, .. } => {
                calls.push(copy(stream));
                calls.extend(synchronise(stream as usize));
            }
            Op::LaunchGraph { stream, graph } => {
                calls.push(launch(stream, trace.kernels + graph, 1))
            }
            Op::RecordEvent { stream, event } => {
                calls.push(Call::Record { stream: stream as usize, event: event as usize });
            }
            Op::StreamWait { stream, event } => {
                calls.push(Call::StreamWait { stream: stream as usize, event: event as usize });
            }
            Op::SynchroniseStream { stream } => calls.extend(synchronise(stream as usize)),
            Op::SynchroniseEvent { event } => {
                calls.push(Call::Synchronise { event: event as usize, is_hooked: true });
            }
            Op::SynchroniseDevice => calls.extend((0..streams).flat_map(synchronise)),
        }
    }
    Program::Replayed { calls: calls.into(), streams }
}

/// `GPUFRAC_TRACES` lists the files, as `PATH` lists folders.
#[test]
#[ignore = "it needs traces"]
fn traces_keep_their_promises() {
    let paths = std::env::var_os("GPUFRAC_TRACES").expect("GPUFRAC_TRACES names the traces");
    for path in std::env::split_paths(&paths) {
        println!("{}", path.display());
        let program = read(&path);
        let replayed =
            |entitlement| Job { program: program.clone(), ..job(0, Some(entitlement), hog()) };
        for part in [0.3, 0.8] {
            kept(mix(vec![replayed(share(part)), job(1, Some(share(1.0 - part)), hog())]));
        }
        kept(mix(vec![replayed(limit(0.3))]));
    }
}
