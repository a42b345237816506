use gpusim::Access;

use crate::rig::{Rig, built, h200, outcome};

#[test]
fn masks_are_read_as_measured() {
    let machine = h200(1);
    let rig = Rig::new(&machine);
    let uuid = &machine.gpus[0].uuid;
    let digits = &uuid[4..];
    let check = |masks: &str, expected: Result<String, u32>| {
        for mask in masks.split('|') {
            let mask = mask.replace("{U}", uuid).replace("{digits}", digits);
            assert_eq!(rig.masked(&mask), expected, "{mask:?}");
        }
    };
    for masks in [
        "0|0,1|0,1,0|0,-1,0|0,|0,,0|00|+0|-0|0x0|0.5|0abc|0-3|0 0|0;0|0，0|4294967296| 0|0 |0\r",
        "{U}|{U} |{U}a|{U}z|{U},0|0,{U}|{U},junk|MIG-{digits}",
        &uuid[..5],
        &uuid[..15],
        &uuid.to_uppercase(),
        &format!("GPU-{}", digits.replace('-', "")),
    ] {
        check(masks, Ok(uuid.clone()));
    }
    check("|-1|1|1,0|,0|[0]|\"0\"|'0'|all|none|NoDevFiles|cuda:0", Err(100));
    check("junk,{U}|GPU-|gpu-{digits}|{digits}| {U}", Err(100));
    check("0,0|0, 0|0 ,0|0abc,0|{U},{U}", Err(101));
    check(&format!("{uuid},{}", &uuid[..12]), Err(101));
}

#[test]
fn the_order_is_fastest_first_unless_asked() {
    let mut machine = h200(2);
    machine.gpus[1].speed = 1;
    let rig = Rig::new(&machine);
    let [slow, fast] = [0, 1].map(|at| &machine.gpus[at].uuid);
    let ordered = |order| outcome(rig.victim().env("CUDA_DEVICE_ORDER", order));
    assert_eq!(rig.masked("0"), Ok(fast.clone()));
    assert_eq!(ordered("FASTEST_FIRST"), Ok(format!("{fast},{slow}")));
    assert_eq!(ordered("PCI_BUS_ID"), Ok(format!("{slow},{fast}")));
    for order in ["pci_bus_id", "word", ""] {
        assert_eq!(ordered(order), Err(101));
    }
}

#[test]
fn unreachable_gpus_renumber_the_rest() {
    let mut machine = h200(4);
    machine.gpus[0].access = Access::Hidden;
    machine.gpus[1].access = Access::Denied;
    machine.gpus[2].lost = Some(15);
    assert_eq!(Rig::new(&machine).masked("0"), Ok(machine.gpus[3].uuid.clone()));
    machine.lost_breaks_cuda = true;
    assert_eq!(Rig::new(&machine).masked("0"), Err(999));
}

#[test]
fn driver_470_shows_one_mig_instance() {
    let mut machine = h200(2);
    let instances = machine.split(1, 2, 9_984);
    let rig = Rig::new(&machine);
    let printed = |at: usize| instances[at].replace("MIG-", "GPU-");
    assert_eq!(rig.masked(&instances[1]), Ok(printed(1)));
    let old = outcome(rig.victim().env("LD_LIBRARY_PATH", &built().driver_470));
    assert_eq!(old, Ok(printed(0)));
}
