// Protocol conformances, reflection, errors and Objective-C interoperability, which the runtime finds by section.
import Foundation

protocol Shape { var area: Int { get } }
struct Square: Shape {
    let side: Int
    var area: Int { side * side }
}
struct Failure: Error {}
final class Greeter: NSObject {
    @objc func greet() -> String { "hello" }
}

func fail() throws { throw Failure() }

let value: Any = Square(side: 3)
print((value as! Shape).area, Mirror(reflecting: value).children.first!.label!)
print(Greeter().responds(to: NSSelectorFromString("greet")))
do { try fail() } catch { print(type(of: error)) }
