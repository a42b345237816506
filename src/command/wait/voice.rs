//! What a waiter says: a live line on a terminal, or a line for each new reason in a log.

use std::time::{Duration, Instant};

use super::round::Reckoning;
use crate::command::output;
use crate::command::progress::LiveLine;
use crate::command::site::Look;
use crate::model::options::Verbosity;
use crate::model::refusal::Obstacle;
use crate::model::request::Request;
use crate::model::units::show_duration;
use crate::report::waiting::{self, Reason};

pub struct Voice {
    line: LiveLine,
    is_quiet: bool,
    began: Instant,
    text: String,
    logged: Option<Reason>,
}

impl Voice {
    pub fn new(request: &Request, began: Instant) -> Self {
        let is_quiet = request.options.verbosity == Verbosity::Quiet;
        Self { line: LiveLine::new(&request.env), is_quiet, began, text: String::new(), logged: None }
    }

    pub fn is_live(&self) -> bool {
        !self.is_quiet && self.line.is_possible()
    }

    pub fn update(&mut self, look: &Look, reckoning: &Reckoning) {
        let (Err(cause), false) = (&look.plan.outcome, self.is_quiet) else { return };
        let obstacles = obstacles(look, reckoning);
        let (reason, count) = (waiting::reason(cause, &obstacles), look.plan.wish.count);
        let text = || waiting::text(reason, count, reckoning.known.place, &obstacles, output::viewer());
        if self.is_live() {
            self.text = text();
            self.redraw();
        } else if self.logged.replace(reason) != Some(reason) {
            output::say(&format!("waiting {}", text()));
        }
    }

    pub fn redraw(&mut self) {
        if !self.text.is_empty() {
            let waited = show_duration(Duration::from_secs(self.began.elapsed().as_secs()));
            self.line.draw(&format!("waited {waited} {}", self.text));
        }
    }

    pub fn clear(&mut self) {
        self.line.clear();
    }
}

/// The label of each wanted GPU that cannot be had, and why not.
fn obstacles(look: &Look, reckoning: &Reckoning) -> Vec<(String, Obstacle)> {
    let wish = &look.plan.wish;
    let obstacle = |uuid: &String| {
        let position = look.machine.position(uuid)?;
        let obstacle = (reckoning.situation.obstacle(position, wish.pool.share, wish.room))
            .or(look.plan.verdicts[position].obstacle.clone().filter(Obstacle::is_outside))
            .or(reckoning.known.kept.contains(uuid).then_some(Obstacle::Kept))?;
        Some((look.machine.gpus[position].label(), obstacle))
    };
    wish.pool.uuids.iter().filter_map(obstacle).collect()
}
