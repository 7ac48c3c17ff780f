//! Prints a screen once, or again and again.

use jiff::Timestamp;
use serde::Serialize;

use crate::args::Watch;
use crate::failure::Failure;
use crate::screen::{self, Line, Screen};
use crate::text::escape_json;

/// Prints what `read` answers, as JSON or as `draw` lays it out.
pub async fn show<T: Serialize>(
    args: &Watch,
    read: impl AsyncFn() -> Result<T, pgfleet::Error>,
    draw: impl Fn(&T) -> Vec<Line>,
) -> Result<(), Failure> {
    let frame = async || {
        let answer = read().await?;
        Ok::<_, Failure>(match args.json {
            true => escape_json(&serde_json::to_string(&answer).unwrap_or_default()) + "\n",
            false => Screen::detect().render(draw(&answer)),
        })
    };
    if !args.watch {
        return screen::print(&frame().await?);
    }
    let in_place = Screen::detect().is_terminal && !args.json;
    if in_place {
        // Scrolls what was there into the terminal's history, instead of erasing it.
        screen::print(&"\n".repeat(Screen::detect().height.min(500)))?;
    }
    loop {
        let began = std::time::Instant::now();
        // An outage is when someone watches, so it ends nothing.
        let text = match frame().await {
            Ok(text) if in_place => redraw(&text),
            Err(failure) if in_place => {
                redraw(&format!("trying again at {:.0}\n{}", Timestamp::now(), failure.report()))
            }
            Ok(text) if args.json => text,
            Ok(text) => text + "\n",
            Err(failure) => {
                screen::note(failure.report().trim_end());
                String::new()
            }
        };
        if !screen::offer(&text)? {
            return Ok(());
        }
        // However large the fleet, watching it keeps one backend busy half the time at most.
        tokio::time::sleep(args.interval.max(began.elapsed())).await;
    }
}

/// Draws over the last frame. It changes no mode of the terminal, so any exit leaves it usable.
fn redraw(text: &str) -> String {
    let room = Screen::detect().height.saturating_sub(1).max(1);
    let mut lines: Vec<_> = text.lines().map(str::to_owned).collect();
    if lines.len() > room {
        let hidden = lines.split_off(room - 1).len();
        lines.push(format!("… {hidden} more lines"));
    }
    let lines: String = lines.iter().map(|line| format!("\x1b[2K{line}\n")).collect();
    format!("\x1b[H{lines}\x1b[J")
}
