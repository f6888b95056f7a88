//! Runs tenants for the rows, and remembers each run so that rows can share it.

use super::Product;
use super::outcome::Outcome;
use super::stage::Stage;
use super::tenant::{Contender, Tenant};
use crate::interrupt;
use crate::load::{Launch, Length, Shape};
use anyhow::{Result, ensure};
use gpufrac_sim::{Spec, Timing};
use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

const CALIBRATION: Duration = Duration::from_millis(400);

pub struct Lab<'a> {
    pub product: &'a Product,
    pub timing: Timing,
    runs: RefCell<Vec<(Run, Rc<Outcome>)>>,
    costs_per_work: RefCell<HashMap<Shape, f64>>,
}

#[derive(PartialEq)]
struct Run {
    contender: Contender,
    simulated: bool,
    window: Duration,
    tenants: Vec<Tenant>,
}

/// One row's measurement of one contender.
pub struct Trial<'a> {
    pub lab: &'a Lab<'a>,
    pub contender: &'a Contender,
    pub simulated: bool,
    pub window: Duration,
    /// What the contender's processes wrote.
    pub stderr: RefCell<Vec<String>>,
}

impl<'a> Lab<'a> {
    pub fn new(product: &'a Product, timing: Timing) -> Self {
        Self { product, timing, runs: RefCell::default(), costs_per_work: RefCell::default() }
    }

    pub fn trial(
        &'a self,
        contender: &'a Contender,
        simulated: bool,
        window: Duration,
    ) -> Trial<'a> {
        Trial { lab: self, contender, simulated, window, stderr: RefCell::default() }
    }

    /// A real GPU keeps no record, so a kernel counts for what it takes back to back, alone.
    fn cost_per_work(&self, shape: &Shape) -> Result<f64> {
        let length = match shape.length {
            Length::Changing { then_ns, .. } => Length::Fixed { ns: then_ns },
            Length::Varied { min_ns, max_ns, .. } => Length::Varied { min_ns, max_ns, seed: 0 },
            fixed @ Length::Fixed { .. } => fixed,
        };
        let launch = if shape.launch == Launch::Ex { Launch::Kernel } else { shape.launch };
        let (grid, streams) = (shape.grid, shape.streams.max(1));
        let shape = Shape { length, launch, grid, streams, ..Shape::default() };
        if let Some(&known) = self.costs_per_work.borrow().get(&shape) {
            return Ok(known);
        }
        let mut stage = Stage::new(self.product, &Contender::NoShim, None)?;
        stage.add(&[Tenant::sharing(1.0, shape.clone())])?;
        stage.go()?;
        interrupt::sleep(Contender::NoShim.warm_up())?;
        let work_per_s = Outcome::measure(&mut stage, CALIBRATION)?.share(0);
        ensure!(work_per_s > 0.0, "the kernels reported no progress");
        self.costs_per_work.borrow_mut().insert(shape, work_per_s.recip());
        Ok(work_per_s.recip())
    }
}

impl<'a> Trial<'a> {
    /// The tenants on a GPU, set up and not yet launching.
    pub fn stage(&self, tenants: &[Tenant]) -> Result<Stage<'a>> {
        self.stage_on(Spec { timing: self.lab.timing, ..Spec::default() }, tenants)
    }

    /// The same with this kind of card, if the GPU is simulated.
    pub fn stage_on(&self, card: Spec, tenants: &[Tenant]) -> Result<Stage<'a>> {
        let shapes = tenants.iter().map(|tenant| &tenant.processes[0]);
        let costs = shapes
            .map(|shape| if self.simulated { Ok(1.0) } else { self.lab.cost_per_work(shape) });
        let costs = costs.collect::<Result<Vec<_>>>()?;
        let ordinals =
            tenants.iter().flat_map(|tenant| &tenant.processes).flat_map(|shape| &shape.gpus);
        let gpus = usize::try_from(ordinals.max().copied().unwrap_or(0))? + 1;
        let spec = Spec { gpus, ..card };
        let mut stage =
            Stage::new(self.lab.product, self.contender, self.simulated.then_some(&spec))?;
        stage.add(tenants)?;
        stage.members.iter_mut().zip(costs).for_each(|(member, cost)| member.cost_per_work = cost);
        Ok(stage)
    }

    /// The tenants, launching and warmed up.
    pub fn start(&self, tenants: &[Tenant]) -> Result<Stage<'a>> {
        let mut stage = self.stage(tenants)?;
        stage.go()?;
        interrupt::sleep(self.contender.warm_up())?;
        Ok(stage)
    }

    pub fn run(&self, tenants: &[Tenant]) -> Result<Rc<Outcome>> {
        let outcome = match self.contender {
            Contender::NoShim => self.run_with_no_shim(tenants),
            _ => self.run_once(tenants.to_vec()),
        }?;
        self.stderr.borrow_mut().extend_from_slice(&outcome.stderr);
        Ok(outcome)
    }

    pub fn run_with_no_shim(&self, tenants: &[Tenant]) -> Result<Rc<Outcome>> {
        // A lone load is steady, so a short look is enough.
        let window = if tenants.len() == 1 { self.window / 3 } else { self.window };
        let trial = self.lab.trial(&Contender::NoShim, self.simulated, window);
        trial.run_once(tenants.iter().cloned().map(Tenant::unmanaged).collect())
    }

    /// A tenant with the GPU to itself, and no shim.
    pub fn run_alone(&self, tenant: &Tenant) -> Result<Rc<Outcome>> {
        self.run_with_no_shim(std::slice::from_ref(tenant))
    }

    fn run_once(&self, tenants: Vec<Tenant>) -> Result<Rc<Outcome>> {
        let (contender, simulated, window) = (self.contender.clone(), self.simulated, self.window);
        let run = Run { contender, simulated, window, tenants };
        if let Some((_, outcome)) = self.lab.runs.borrow().iter().find(|(done, _)| *done == run) {
            return Ok(Rc::clone(outcome));
        }
        let outcome = Rc::new(Outcome::measure(&mut self.start(&run.tenants)?, window)?);
        self.lab.runs.borrow_mut().push((run, Rc::clone(&outcome)));
        Ok(outcome)
    }
}
