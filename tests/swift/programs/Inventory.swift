// A library for Embedded Swift, which has no existentials and no metadata.

public protocol Weighted {
    var weight: Int { get }
}

public enum Item: Weighted, Equatable {
    case crate(Int), barrel(liters: Int, density: Int), empty

    public var weight: Int {
        switch self {
        case .crate(let weight): weight
        case .barrel(let liters, let density): liters * density
        case .empty: 0
        }
    }
}

open class Container {
    public var items: [Item] = []
    public init() {}
    open var tare: Int { 10 }
    public func getTotalWeight() -> Int { tare + sumWeights(items) }
}

public func sumWeights<Element: Weighted>(_ elements: [Element]) -> Int {
    elements.reduce(0) { $0 + $1.weight }
}

public let primes = [2, 3, 5, 7, 11]
