// The entry point of a program that imports Geometry. Each line of its output depends on another kind of metadata.

import Geometry

@inline(never) func measure<Figure: Shape>(_ figure: Figure) -> String { "\(Figure.Unit.self) \(figure.area)" }

@main struct Drawing {
    static func main() async throws {
        let values = makeValues()
        print("conformances:", values.map { ($0 as? Labeled)?.label ?? "none" })
        print("witnesses:", values.compactMap { ($0 as? any Shape)?.getName() })
        print("associated types:", measure(Circle(radius: 2)), makeDefaultShape().area)
        print("reflection:", Path.joined(.point(x: 1, y: 2), .label("end")), Meters(), Inches())
        print("lookup:", _typeByName("8Geometry6PluginC").map(String.init(reflecting:)) ?? "none")
        print("identity:", Set([Meters.self, Inches.self, Meters.self].map { ObjectIdentifier($0 as Any.Type) }).count)
        let keyPaths = getMarginKeyPaths()
        print("key paths:", keyPaths[0] == keyPaths[1], keyPaths[0] == keyPaths[2], Margins()[keyPath: keyPaths[1]]!)
        print("imported key paths:", getInsetKeyPaths()[0] == getInsetKeyPaths()[1])
        print("strings:", captions.joined(separator: ", "))
        print("replacement:", getScale())
        print("async:", try await DoubledLayer([Square(side: 1)]).render())
        let tally = Tally()
        async let firstTotal = tally.add(20)
        _ = await firstTotal
        print("actor:", await tally.add(22))
        do { throw RenderError.tooLarge(side: 9) } catch { print("error:", error) }
    }
}
