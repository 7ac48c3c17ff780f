//! Seeded properties of the parser. Nothing here connects.

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use super::*;

const PIECES: &[&str] = &["Zq", "Xj7", "4717"];
const MARKS: &[&str] = &[
    "@", ":", "/", "?", "#", "&", "=", "%", "%4", "%00", " ", "'", "\"", "\\", ",", ";", "[", "]",
    "+", "://", "é", "\n",
];

fn password(rng: &mut StdRng) -> String {
    (0..rng.random_range(1..8))
        .map(|_| *[PIECES, MARKS].choose(rng).unwrap().choose(rng).unwrap())
        .collect()
}

/// All that an error, `Debug` or a server's complaint could show.
fn visible(string: &str) -> String {
    match Connector::with_env(string, &env(&[("PGUSER", "u")])) {
        Err(error) => format!("{error} {error:?}"),
        Ok(connector) => format!("{connector:?} {:?}", connector.shared.settings.config),
    }
}

#[test]
fn no_piece_of_an_unescaped_password_is_shown() {
    let mut rng = StdRng::seed_from_u64(1);
    for template in [
        "postgres://u:{}@h/d",
        "postgres://u:{}@h:1,i/d?sslmode=prefer&bogus=1",
        "postgres://u:{}@h?port=x",
        "postgres://u:{}@[::1/d",
        "postgres://u:p@h/d?password={}",
        "postgres://h:1/d?password={}&port=2",
        "postgres://h/d&password={}",
        "postgres:/u:{}@h/d",
        "mysql://u:{}@h/d",
        "u:{}@h/d",
        "'postgres://u:{}@h/d",
        "host=h password={} user=u",
        "password={} host=h",
        "host=h password='{}' user=u",
        "host=h password=\"{}\" user=u",
        "host=h user= password={}",
        "host=h,password={}",
        "dbname=postgres://u:{}@h/d",
        "Host=h;Password={};Username=u",
        "Password={};Host=h",
    ] {
        for _ in 0..1500 {
            let string = template.replace("{}", &password(&mut rng));
            let shown = visible(&string);
            assert!(!PIECES.iter().any(|piece| shown.contains(piece)), "{string:?} shows {shown}");
        }
    }
}

#[test]
fn an_escaped_password_arrives_intact() {
    let mut rng = StdRng::seed_from_u64(2);
    for _ in 0..1500 {
        let password = password(&mut rng);
        let encoded: String = password.bytes().map(|byte| format!("%{byte:02x}")).collect();
        let quoted = password.replace('\\', r"\\").replace('\'', r"\'");
        for string in [
            format!("postgres://u:{encoded}@h/d"),
            format!("postgres://u@h/d?password={encoded}"),
            format!("password='{quoted}' host=h user=u"),
        ] {
            let connector = connector(&string);
            let read = connector.shared.settings.config.get_password();
            assert_eq!(read, Some(password.as_bytes()), "{string:?}");
        }
    }
}

#[test]
fn any_text_is_read_or_refused_without_control_characters() {
    let words = &["postgres://", "jdbc:", "host=", "port=", "password=", "ssl=", "\u{1b}", "\0"];
    let mut rng = StdRng::seed_from_u64(3);
    for _ in 0..20_000 {
        let string: String = (0..rng.random_range(0..12))
            .map(|_| *[words, PIECES, MARKS].choose(&mut rng).unwrap().choose(&mut rng).unwrap())
            .collect();
        assert!(!visible(&string).contains(char::is_control), "{string:?}");
    }
}
