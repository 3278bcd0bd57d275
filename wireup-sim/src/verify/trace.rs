//! A run, told step by step.

use std::fmt::Write;

use wireup_core::Time;

use super::explorer::Explorer;
use super::process::Table;
use super::wire::{Arrival, End, Output};
use super::world::{Action, World};

/// Replays `actions`, and says what each did.
pub fn tell(model: &Explorer, actions: &[Action]) -> String {
    let table = &mut *model.table.lock().unwrap();
    let (mut world, mut prologue, start) = model.prologue(table);
    let mut text = String::new();
    if model.scenario.warm && start.breach.is_none() {
        (world, prologue) = (start, Vec::new());
        text += "       (every process has connected, and paused)\n";
    }
    for (number, &action) in (1..).zip(prologue.iter().chain(actions)) {
        let (headline, mut outputs) = (headline(model, &world, table, action), Vec::new());
        model.apply(&mut world, table, action, &mut |output| outputs.push(output.clone()));
        let _ = writeln!(text, "  {number:3}. {headline}");
        for output in outputs {
            let line = match output {
                Output::Dial(end, _) => format!("dials {}", link(model, end)),
                Output::Put(end, arrival) => format!("sends {} on {}", thing(table, &arrival), link(model, end)),
                Output::Shut(end, _) => format!("closes {}", link(model, end)),
                Output::Note(note) => format!("* {note}"),
            };
            let _ = writeln!(text, "         {line}");
        }
    }
    text
}

fn headline(model: &Explorer, world: &World, table: &Table, action: Action) -> String {
    let name = |process: u8| &model.scenario.cast[usize::from(process)].name;
    let arrival = |&(end, _, id): &(End, u8, u32)| {
        format!("{} on {}", thing(table, &table.arrivals[id as usize]), link(model, end))
    };
    match action {
        Action::Start(process) => format!("{} starts", name(process)),
        Action::Resume(process) => format!("{} goes on", name(process)),
        Action::Wake(process) => format!("{} polls", name(process)),
        Action::Deliver(end) => {
            let item = world.flying.iter().find(|item| item.0 == end).expect("it was offered");
            format!("{} gets {}", name(item.1), arrival(item))
        }
        Action::Rouse(process) if world.flying.iter().all(|item| item.1 != process) => {
            format!("{} runs again, and polls", name(process))
        }
        Action::DeliverAll(process) | Action::Rouse(process) => {
            let all: Vec<_> = world.flying.iter().filter(|item| item.1 == process).map(arrival).collect();
            format!("{} gets, in one poll, {}", name(process), all.join("; "))
        }
        Action::Idle(time) => format!("all is quiet until {:?}", time - Time::ZERO),
        Action::Delay(time) => format!("everything is held up until {:?}", time - Time::ZERO),
        Action::Reset(end) => format!("FAULT: {} is reset", link(model, end)),
        Action::Cut(rail) => format!("FAULT: rail {rail} goes silent"),
        Action::Move(process) => format!("FAULT: {} gets another address on rail 0", name(process)),
        Action::Kill(process) => format!("FAULT: {} is killed", name(process)),
        Action::Freeze(process) => format!("FAULT: {} stops polling", name(process)),
        Action::PowerOff(process) => format!("FAULT: the host of {} drops off the network", name(process)),
        Action::Stall(Some(process), span) => format!("FAULT: {} is stopped for {span:?}", name(process)),
        Action::Stall(None, span) => format!("FAULT: every process is stopped for {span:?}"),
        Action::Finish => "nothing more happens".into(),
    }
}

fn link(model: &Explorer, end: End) -> String {
    let cast = &model.scenario.cast;
    let to = cast.iter().find(|role| role.host == end.host).map_or("nobody", |role| &role.name);
    format!("[{} to {to}, rail {}, dial {}]", cast[usize::from(end.dialler)].name, end.rail, end.serial)
}

fn thing(table: &Table, arrival: &Arrival) -> String {
    match arrival {
        Arrival::Connected => "\"connected\"".into(),
        Arrival::Finished => "\"closed\"".into(),
        Arrival::Reset => "\"reset\"".into(),
        Arrival::Exited => "\"exited\"".into(),
        Arrival::Refused => "\"refused\"".into(),
        Arrival::Packet(bytes) => table.local(0).process.describe(bytes),
        Arrival::BulkStart(_, len) => format!("the start of a bulk of {len} bytes"),
        Arrival::BulkEnd(_) => "the rest of the bulk".into(),
    }
}
