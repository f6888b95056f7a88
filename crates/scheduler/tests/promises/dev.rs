use crate::*;
use crate::program::*;
use crate::judge::*;
use crate::generator::job;
use crate::world::*;
use gpufrac_scheduler::*;
fn show(name:&str, jobs: Vec<Job>) { show_w(name,jobs,5) }
fn show_w(name:&str, jobs: Vec<Job>, secs:i64) {
    if let Ok(only)=std::env::var("ONLY") && !only.split(',').any(|o|name.contains(o)) {return}
    let mix=Mix{hardware:driver::Hardware{has_one_queue:std::env::var("ONEQ").is_ok(),..driver::H100},jobs,exit:None,window_ns:secs*SECOND};
    let t=std::time::Instant::now();
    let o=mix.judge();
    print!("{name:18} busy {:.3}/{:.3} ",o.iter().map(|o|o.busy).sum::<f64>(),o.iter().map(|o|o.bare_busy).sum::<f64>());
    for o in o.iter().take(3) { print!("| s{:.2} v{:.3}/{:.2} b{:.3}/{:.2}",o.terms.map_or(0.0,|t|t.share.as_f64()),o.speed,o.bare_speed,o.busy,o.alone_busy); if o.excess_ns>0 {print!(" x{}",(o.excess_ns-o.longest_kernel_ns)/MILLISECOND)} }
    println!(" {}ms",t.elapsed().as_millis());
}
fn j(v:&[(Terms,Recipe)])->Vec<Job>{v.iter().enumerate().map(|(i,&(t,r))|job(i,Some(t),r)).collect()}
#[test] fn dev() {
    let h=Recipe::hog(1000); let s=share;
    let var=Recipe{lengths:Lengths::DataDependent,..Recipe::hog(1600)};
    let rq=Recipe::requests; let lb=Recipe::launch_bound;
    show("equal",j(&[(s(0.2),h),(s(0.5),h),(s(0.3),h)]));
    show("unlike",j(&[(s(0.2),Recipe::hog(20000)),(s(0.5),Recipe::hog(20)),(s(0.3),Recipe::hog(2000))]));
    show("varied",j(&[(s(0.2),var),(s(0.5),var),(s(0.3),var)]));
    show("60ms",j(&[(s(0.2),Recipe::hog(60000)),(s(0.5),Recipe::hog(60000)),(s(0.3),Recipe::hog(60000))]));
    show("streams",j(&[(s(0.5),Recipe{streams:8,launches:32,..h}),(s(0.5),h)]));
    show("threads",j(&[(s(0.5),Recipe{threads:8,lengths:Lengths::HeavyTailed,..rq(20,200,0)}),(s(0.5),h)]));
    show("32",(0..32).map(|i|job(i,Some(s([1.0,3.0][i%2]/64.0)),h)).collect());
    show("procs",(0..9).map(|i|Job{id:i,..job(usize::from(i==8),Some(s(0.5)),h)}).collect());
    show("tiny",j(&[(s(0.001),h),(s(0.004),h)]));
    for (n,r) in [("1ms",h),("20ms",Recipe::hog(20000)),("20us",Recipe::hog(20)),("var",var),("sync",rq(1,100,0)),("poll",Recipe{waiting:Waiting::Poll(0),..rq(1,100,0)}),("lb",lb(60,100)),("lbvar",Recipe{lengths:Lengths::HeavyTailed,..lb(60,100)}),("8s",Recipe{streams:8,launches:32,..h}),("copy",Recipe{copies:Some((1,20000)),..Recipe::hog(50)}),("warm",Recipe{warm_up_steps:8,lengths:Lengths::DataDependent,..rq(1,10000,0)})] {
        show(&format!("limit-{n}"),j(&[(limit(0.3),r)]));
    }
    show("limit-hog",j(&[(limit(0.3),h),(s(0.1),h)]));
    show("limit-hog7",j(&[(limit(0.7),h),(s(0.3),h)]));
    show("limit-out5",vec![job(0,Some(limit(0.3)),Recipe::hog(5000)),job(1,None,h)]);
    show("limit-out20us",vec![job(0,Some(limit(0.3)),Recipe::hog(20)),job(1,None,h)]);
    show("below-lb",j(&[(limit(0.5),lb(20,104))]));
    show("below-phases",j(&[(limit(0.5),rq(1,2000,8000))]));
    show("below-copies",j(&[(limit(0.5),Recipe{copies:Some((1,5000000)),..h})]));
    show("sync",j(&[(s(0.5),rq(1,100,0)),(s(0.5),h)]));
    show("poll",j(&[(s(0.8),Recipe{waiting:Waiting::Poll(0),..rq(1,500,0)}),(s(0.2),h)]));
    show("poll50",j(&[(s(0.8),Recipe{waiting:Waiting::Poll(0),..rq(10,50,300)}),(s(0.2),h)]));
    show("syncgap",j(&[(s(0.5),rq(1,100,400)),(s(0.5),h)]));
    show("bound-hog",j(&[(s(0.5),lb(28,100)),(s(0.5),h)]));
    show("bound-hog9",j(&[(s(0.1),lb(28,100)),(s(0.9),h)]));
    show("bound-two",j(&[(s(0.1),lb(28,100)),(s(0.9),lb(28,100))]));
    show("bound-three",j(&[(s(0.1),lb(60,260)),(s(0.6),lb(60,260)),(s(0.3),lb(60,260))]));
    show("bound-sync",j(&[(s(0.2),lb(10,100)),(s(0.8),rq(1,100,0))]));
    show("high",j(&[(Terms{priority:Priority::High,..s(0.4)},rq(10,500,20000)),(s(0.3),h),(s(0.3),h)]));
    show("xhigh",j(&[(Terms{priority:Priority::High,..s(0.5)},Recipe{copies:Some((3,170000)),..rq(3,36,0)}),(s(0.5),h)]));
    show("xcop",j(&[(s(0.4),Recipe{copies:Some((1,150000)),..lb(40,112)}),(s(0.6),h)]));
    show("xpoll",j(&[(s(0.7),Recipe{waiting:Waiting::Poll(0),..rq(10,50,300)}),(s(0.3),h)]));
    show("low",j(&[(Terms{priority:Priority::Low,..s(0.2)},h),(s(0.2),h)]));
    show("normal",j(&[(s(0.4),rq(10,500,20000)),(s(0.3),h),(s(0.3),h)]));
    show("phases",j(&[(s(0.5),rq(10,1000,15000)),(s(0.5),rq(14,500,10000))]));
    show("hog-phases",j(&[(s(0.5),rq(10,1000,15000)),(s(0.5),h)]));
    show("copies",j(&[(s(0.5),Recipe{copies:Some((1,5000000)),..h}),(s(0.5),h)]));
    show("copies10",j(&[(s(0.8),Recipe{copies:Some((10,21000)),..rq(200,50,0)}),(s(0.2),h)]));
    show("waits",j(&[(s(0.2),Recipe{stream_waits:Some(1),lengths:Lengths::HeavyTailed,..rq(200,50,0)}),(s(0.8),h)]));
    show("persistent",j(&[(s(0.5),Recipe{is_persistent:true,..h}),(s(0.5),h)]));
    show_w("1s",j(&[(s(0.02),rq(1,1000000,0)),(s(0.98),rq(20,1000,0))]),100);
    show_w("1s-sync",j(&[(s(0.02),rq(1,1000000,0)),(s(0.98),rq(1,1000,1000))]),100);
    show("unmanaged",vec![job(0,Some(s(0.3)),h),job(1,Some(s(0.7)),h),job(2,None,h)]);
    let c=Recipe{has_collective:true,..rq(1,1000,100)};
    for (n,a,b,r) in [("coll-eq",0.5,0.5,c),("coll-uneq",0.25,0.75,c),("coll-deep",0.25,0.75,Recipe{waiting:Waiting::Synchronise(2),launches:10,..c})] {
      show(n,[(0,0),(0,1),(1,0),(1,1)].map(|(t,gpu)|Job{gpu,..job(t,Some(s([a,b][t])),r)}).into());
    }
    show("coll-hog",vec![job(0,Some(s(0.5)),c),Job{gpu:1,..job(0,Some(s(0.5)),c)},job(1,Some(s(0.5)),h)]);
    let c=Recipe{has_collective:true,..rq(1,100,10)};
    show("coll-limit",vec![job(0,Some(limit(0.3)),c),Job{gpu:1,..job(0,Some(limit(0.3)),c)}]);
    let t:Vec<_>=["ddp-copies-v100","qwen-h100","train-waits-v100","vllm-prefill-decode"].map(|n|(n,replay::read(std::path::Path::new(&format!("/work/shared/data/traces/{n}.json.gz"))))).into();
    let tj=|i:usize,k:usize,terms|Job{program:t[k].1.clone(),..job(i,Some(terms),h)};
    for k in 0..4 { let n=&t[k].0[..4];
      show(&format!("t-{n}"),vec![tj(0,k,s(0.8)),job(1,Some(s(0.2)),h)]);
      show(&format!("t-{n}-.3"),vec![tj(0,k,s(0.3)),job(1,Some(s(0.7)),h)]);
      show(&format!("t-{n}-1%"),vec![tj(0,k,s(0.5)),job(1,Some(s(0.5)),rq(1,10,500000))]);
      show(&format!("t-{n}-lim"),vec![tj(0,k,limit(0.3))]);
    }
    for sh in [0.2,0.4,0.5,0.6,0.7] { show(&format!("t-ddp{sh}"),vec![tj(0,0,s(sh)),job(1,Some(s(1.0-sh)),h)]); }
    show("t-three",vec![tj(0,0,s(0.2)),tj(1,1,s(0.5)),tj(2,2,s(0.3))]);
    show("t-three2",vec![tj(0,2,s(0.2)),tj(1,0,s(0.5)),tj(2,3,s(0.3))]);
}
