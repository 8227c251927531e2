// The types of a program that imports Geometry.

import Geometry

protocol Labeled { var label: String { get } }

extension Square: Labeled { var label: String { "square \(side)" } }
extension Array: Labeled where Element: Labeled { var label: String { map(\.label).joined(separator: "+") } }

struct Circle: Shape, Codable {
    var radius: Double
    var area: Double { 3 * radius * radius }
    func getName() -> String { "a circle of radius \(radius)" }
}

// These properties have identical accessors, but their key paths must not be equal.
struct Margins {
    var storage = 4
    var left: Int { get { storage } set { storage = newValue } }
    var right: Int { get { storage } set { storage = newValue } }
}

final class DoubledLayer: Layer<Square> {
    override func getCount() -> Int { 2 * super.getCount() }
}

actor Tally {
    var total = 0
    func add(_ amount: Int) -> Int { total += amount; return total }
}

enum RenderError: Error { case tooLarge(side: Int) }

@_dynamicReplacement(for: getScale()) func getTripledScale() -> Int { 3 * getScale() }

@inline(never) func getMarginKeyPaths() -> [AnyKeyPath] { [\Margins.left, \Margins.right, \Margins.left] }

@inline(never) func getInsetKeyPaths() -> [AnyKeyPath] { [\Insets.top, \Insets.bottom] }

@inline(never) func makeValues() -> [Any] { [Square(side: 2), [Square(side: 3), Square(side: 4)], Circle(radius: 1)] }
