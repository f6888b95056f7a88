//! Why a file can't be replayed.

const HOW_TO_RECORD: &str = "\
To record a trace, run a few steps of the job, after its warm-up, like this:
    from torch.profiler import profile, ProfilerActivity
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as p:
        for _ in range(5): step()
    p.export_chrome_trace(\"job.json\")";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error("it is not a PyTorch profiler trace: {0}\n{HOW_TO_RECORD}")]
    NotATrace(String),
    #[error("it has no GPU events, so perhaps only the CPU was profiled\n{HOW_TO_RECORD}")]
    NoGpuEvents,
    #[error("it breaks off before its first GPU event, so it may be incomplete\n{HOW_TO_RECORD}")]
    Truncated,
    #[error(
        "its only GPU events are collectives, or were launched before the profile began\n\
         {HOW_TO_RECORD}"
    )]
    NothingToReplay,
}
