//! A run, told step by step.

use std::fmt::Write;

use wireup_core::Time;

use super::process::Table;
use super::wire::{Arrival, End, Output};
use super::world::{Action, Explorer, World};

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
        Action::DeliverAll(process) => {
            let all: Vec<_> = world.flying.iter().filter(|item| item.1 == process).map(arrival).collect();
            format!("{} gets, in one poll, {}", name(process), all.join("; "))
        }
        Action::Idle(time) => format!("all is quiet until {:?}", time - Time::ZERO),
        Action::Delay(time) => format!("everything is held up until {:?}", time - Time::ZERO),
        Action::Reset(end) => format!("FAULT: {} is reset", link(model, end)),
        Action::Cut(rail) => format!("FAULT: rail {rail} goes silent"),
        Action::Kill(process) => format!("FAULT: {} is killed", name(process)),
        Action::Freeze(process) => format!("FAULT: {} stops polling", name(process)),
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
        Arrival::Refused => "\"refused\"".into(),
        Arrival::Packet(bytes) => table.local(0).process.describe(bytes),
        Arrival::BulkStart(_, len) => format!("the start of a bulk of {len} bytes"),
        Arrival::BulkEnd(_) => "the rest of the bulk".into(),
    }
}

/// Names a message of the rendezvous or the control links.
pub fn describe_control(bytes: &[u8]) -> &'static str {
    let names = ["join", "placed", "attach", "report", "progress", "roster", "fail"];
    bytes.first().and_then(|kind| names.get(usize::from(*kind).checked_sub(1)?)).unwrap_or(&"news")
}

/// Names the frames and records of a packet. It is for people only, so it takes no care over bytes that it cannot read.
pub fn describe_packet(mut bytes: &[u8]) -> String {
    let mut names = Vec::new();
    while let Some(&kind) = bytes.first() {
        let (name, len) = match kind {
            b'w' => ("hello", bytes.len()),
            1 => ("welcome", bytes.len()),
            2 => {
                let reason = bytes.get(4..).unwrap_or_default().iter().take_while(|byte| !byte.is_ascii_control());
                return format!("refusal ({})", reason.map(|&byte| char::from(byte)).collect::<String>());
            }
            3 => ("confirm", 33),
            4 => break,
            5 => ("ping", 9),
            6 => ("pong", 9),
            _ => ("pull", 29),
        };
        names.push(name);
        bytes = bytes.get(len..).unwrap_or_default();
    }
    bytes = bytes.get(17..).unwrap_or_default();
    while let Some((&[a, b, c, d, kind], body)) = bytes.split_first_chunk() {
        names.push(match kind {
            1 => "message",
            2 => "offer",
            3 => "settled",
            4 => "credit",
            5 => "blocked",
            6 => describe_control(body),
            _ => "close",
        });
        bytes = bytes.get(u32::from_le_bytes([a, b, c, d]).max(1) as usize..).unwrap_or_default();
    }
    if names.is_empty() { "an acknowledgement".into() } else { names.join("+") }
}
