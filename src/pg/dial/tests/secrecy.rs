//! Seeded properties of the parsers. Nothing here reaches a server.

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use super::*;
use crate::pg::conninfo::params::ConnParams;
use crate::pg::conninfo::settings::Settings;
use crate::pg::dial::passfile;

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
        "user= postgres://u:{}@h/d",
        "host=h options= password={}",
        "host=h application_name= password={}",
        "postgres://h/d?options=-c%20lock_timeout=5s?password={}",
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

#[test]
fn a_valid_string_with_a_few_characters_changed_causes_no_panic() {
    let valid = [
        "jdbc:postgresql://u:p%40@[::1]:1,h:2/d?ssl=true&options=-c+a.b=c&keepalives=2",
        "host=a,b port=1,2 password='i\\'m' options='-c a.b=x\\\\ y://z' sslsni=''",
        "Host=h;Password=\"a;\"\"b\";SSL Mode=Prefer",
    ];
    let mut rng = StdRng::seed_from_u64(4);
    for _ in 0..5000 {
        let mut characters: Vec<_> = valid.choose(&mut rng).unwrap().chars().collect();
        for _ in 0..rng.random_range(1..4) {
            let at = rng.random_range(0..characters.len());
            let replaced = at..at + rng.random_range(0..2);
            characters.splice(replaced, MARKS.choose(&mut rng).unwrap().chars());
        }
        let string: String = characters.into_iter().collect();
        let env = env(&[("PGUSER", "u")]);
        // The settings alone, as reading the system's authorities for each string would be slow.
        if let Err(error) =
            ConnParams::gather(&string, &env).and_then(|params| Settings::new(&params))
        {
            assert!(!error.to_string().contains(char::is_control), "{string:?}");
        }
    }
}

#[test]
fn the_password_file_gives_an_escaped_password_intact_whatever_its_other_lines_hold() {
    let mut rng = StdRng::seed_from_u64(5);
    let connector = connector("host=h port=1 dbname=d user=u");
    let Settings { hosts, config, .. } = &connector.shared.settings;
    for _ in 0..5000 {
        let wanted = password(&mut rng).replace('\n', "");
        let escaped = wanted.replace('\\', r"\\").replace(':', r"\:");
        let (junk, other) = (password(&mut rng), password(&mut rng));
        let text = format!("{junk}\nh:1:d:v:{other}\n*:{junk}\nh:*:d:u:{escaped}\n*:*:*:*:{other}");
        assert_eq!(passfile::find(&text, &hosts[0], config), Some(wanted), "{text:?}");
    }
}

#[tokio::test]
async fn no_piece_of_a_password_in_a_file_or_a_variable_is_shown() {
    let home = tempfile::tempdir().unwrap();
    // No server listens in this folder, so each connect reads the files and then fails.
    let folder = home.path().join("sockets");
    let string = format!("host='{}' user=u service=app", folder.display());
    let mut rng = StdRng::seed_from_u64(6);
    for round in 0..300 {
        let secret = password(&mut rng);
        let mut vars = env(&[("HOME", home.path().to_str().unwrap())]);
        let service = if round % 3 == 0 { format!("password={secret}") } else { String::new() };
        write(home.path(), ".pg_service.conf", &format!("[app]\n{service}"));
        vars.extend((round % 3 == 1).then(|| ("PGPASSWORD".to_owned(), secret.clone())));
        write(home.path(), ".pgpass", &format!("{secret}\n*:*:*:*:{secret}"));

        let shown = match Connector::with_env(&string, &vars) {
            Err(error) => format!("{error} {error:?}"),
            Ok(connector) => {
                let error = connector.connect("test").await.err().unwrap();
                format!("{connector:?} {error} {error:?}")
            }
        };
        let shown = shown.replace(home.path().to_str().unwrap(), "~");
        assert!(!PIECES.iter().any(|piece| shown.contains(piece)), "{secret:?} shows {shown}");
    }
}
